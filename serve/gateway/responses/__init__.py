"""The stateful part of the Responses API. Gateways keep it, so that any replica can answer a follow-up."""
