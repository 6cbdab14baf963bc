# specfleet's alerts. docs/runbook.md has a section for each.
# Every node repeats the gauges that have only a `model`, hence `max by (model)`.
groups:
  - name: specfleet-service
    rules:
      - alert: SpecfleetUnreachable
        expr: absent(up{job="specfleet"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus can read no node of the fleet.
          runbook: docs/runbook.md#specfleetunreachable

      # Discovery forgets a dead node, and its `up` goes with it. So this looks back.
      - alert: SpecfleetNodeLost
        expr: |
          (group by (instance) (last_over_time(up{job="specfleet"}[1h])) unless on (instance) up{job="specfleet"} == 1)
          and on () up{job="specfleet"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The node at {{ $labels.instance }} does not answer, or has left the cluster.
          runbook: docs/runbook.md#specfleetnodelost

      # A quantile is a guess within its bucket, and can pass a target that every request met. `>= bool` puts
      # all the weight in the bucket that holds the 95th percentile, so a tiny quantile is that bucket's floor.
      # The mean is exact, and catches what the floor misses.
      - alert: SpecfleetFirstTokenSlow
        expr: |
          (
            histogram_quantile(1e-6,
              sum by (model, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))
              >= bool on (model) group_left
              0.95 * sum by (model) (rate(vllm:time_to_first_token_seconds_count[5m]))
            ) > max by (model) (specfleet_first_token_target_seconds)
            or
            sum by (model) (rate(vllm:time_to_first_token_seconds_sum[5m]))
            / sum by (model) (rate(vllm:time_to_first_token_seconds_count[5m]))
            > max by (model) (specfleet_first_token_target_seconds)
          )
          and sum by (model) (increase(vllm:time_to_first_token_seconds_count[5m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} misses its target for the first token."
          runbook: docs/runbook.md#specfleetfirsttokenslow

      - alert: SpecfleetTokensSlow
        expr: |
          (
            histogram_quantile(1e-6,
              sum by (model, le) (rate(vllm:request_time_per_output_token_seconds_bucket[5m]))
              >= bool on (model) group_left
              0.95 * sum by (model) (rate(vllm:request_time_per_output_token_seconds_count[5m]))
            ) > max by (model) (specfleet_per_token_target_seconds)
            or
            sum by (model) (rate(vllm:request_time_per_output_token_seconds_sum[5m]))
            / sum by (model) (rate(vllm:request_time_per_output_token_seconds_count[5m]))
            > max by (model) (specfleet_per_token_target_seconds)
          )
          and sum by (model) (increase(vllm:request_time_per_output_token_seconds_count[5m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} misses its target for the time per token."
          runbook: docs/runbook.md#specfleettokensslow

      - alert: SpecfleetRequestsRefused
        expr: |
          sum by (model) (rate(specfleet_requests_total{model!="", status=~"429|503", throttled=""}[2m]))
          / sum by (model) (rate(specfleet_requests_total{throttled=""}[2m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} turns away {{ $value | humanizePercentage }} of its requests."
          runbook: docs/runbook.md#specfleetrequestsrefused

      - alert: SpecfleetRequestsFailing
        expr: |
          sum by (model) (rate(specfleet_requests_total{status=~"5..", status!="503"}[2m]))
          / sum by (model) (rate(specfleet_requests_total{throttled=""}[2m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.model "The gateway" }} fails {{ $value | humanizePercentage }} of its requests.'
          runbook: docs/runbook.md#specfleetrequestsfailing

      - alert: SpecfleetFailoverFailed
        expr: sum by (model) (increase(specfleet_failovers_total{outcome="failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} lost a request that no other replica could take over."
          runbook: docs/runbook.md#specfleetfailoverfailed

      - alert: SpecfleetEngineCrashing
        expr: max by (model) (specfleet_engine_crashes) >= 2
        labels: {severity: warning}
        annotations:
          summary: The engines of {{ $labels.model }} crashed {{ $value }} times in 30 minutes.
          runbook: docs/runbook.md#specfleetenginecrashing

  - name: specfleet-speculation
    rules:
      - alert: SpecfleetDrafterDisabled
        expr: sum by (model) (specfleet_drafter_disabled) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} kept crashing, and {{ $value }} of its replicas came back without the drafter."
          runbook: docs/runbook.md#specfleetdrafterdisabled

      # Only the first position, which is verified at every K. After a full collapse the controller drafts too
      # little to measure, and its own verdict stands in, unless an operator has turned speculation off.
      - alert: SpecfleetAcceptanceCollapsed
        expr: |
          (
            sum by (model) (increase(specfleet_accepted_tokens_total{position="1"}[10m]))
            / (sum by (model) (increase(specfleet_drafted_tokens_total{position="1"}[10m])) >= 200)
            < 0.5 * sum by (model) (increase(specfleet_accepted_tokens_total{position="1"}[6h] offset 10m))
            / (sum by (model) (increase(specfleet_drafted_tokens_total{position="1"}[6h] offset 10m)) >= 200)
          )
          or max by (model) (
            specfleet_drafter_useless == 1
            and on (model, replica) rate(vllm:generation_tokens_total[5m]) > 0
            unless on (model, replica) (specfleet_k_pinned == 1 and specfleet_k == 0)
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} accepts under half as many drafts as it did, or nearly none."
          runbook: docs/runbook.md#specfleetacceptancecollapsed

      - alert: SpecfleetSpeculationLosing
        expr: |
          avg by (model) (
            (specfleet_estimated_gain or specfleet_predicted_gain)
            and on (model, replica) specfleet_k > 0
            and on (model, replica) rate(vllm:generation_tokens_total[2m]) > 0
          ) < 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} makes an estimated {{ $value | humanizePercentage }} of its throughput at K=0.
          runbook: docs/runbook.md#specfleetspeculationlosing

      - alert: SpecfleetPoolLost
        expr: count by (model) (specfleet_pool_connected == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has no link to its drafter pool on {{ $value }} of its replicas."
          runbook: docs/runbook.md#specfleetpoollost

      - alert: SpecfleetPoolLate
        expr: |
          sum by (model) (increase(specfleet_pool_deadline_misses_total[5m])) >= 10
          and sum by (model) (increase(specfleet_pool_deadline_misses_total[5m]))
          > 0.1 * sum by (model) (increase(specfleet_pool_round_trip_seconds_count[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The drafter pool of {{ $labels.model }} often answers too late.
          runbook: docs/runbook.md#specfleetpoollate

  - name: specfleet-scaling
    rules:
      - alert: SpecfleetNoReplica
        expr: |
          max by (model) (specfleet_replicas) == 0
          and (max by (model) (specfleet_replicas_wanted) > 0 or sum by (model) (specfleet_gateway_waiting) > 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} needs a replica, and has none."
          runbook: docs/runbook.md#specfleetnoreplica

      - alert: SpecfleetNoCapacity
        expr: max by (model) (specfleet_replicas_wanted) - max by (model) (specfleet_replicas_granted) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The cluster has no room for {{ $value }} of the replicas that {{ $labels.model }} wants.
          runbook: docs/runbook.md#specfleetnocapacity

      - alert: SpecfleetReplicasMissing
        expr: max by (model) (specfleet_replicas_granted) - (max by (model) (specfleet_replicas) > 0) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is still waiting for {{ $value }} of its replicas to start."
          runbook: docs/runbook.md#specfleetreplicasmissing

      - alert: SpecfleetAtMaximum
        expr: |
          max by (model) (specfleet_replicas) >= max by (model) (specfleet_replicas_max)
          and (
            sum by (model) (rate(vllm:request_success_total[5m]))
            > max by (model) (specfleet_replicas) * max by (model) (specfleet_replica_capacity_per_second)
            or sum by (model) (specfleet_gateway_waiting) > 0
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} needs more than its max_replicas, which is {{ $value }}."
          runbook: docs/runbook.md#specfleetatmaximum
