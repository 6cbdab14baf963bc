"""A worker with a bug that one prompt brings out."""

from serve.engine.cpu_worker import CpuWorker


class BrittleWorker(CpuWorker):
    def execute_model(self, step, *args, **kwargs):
        if any(request.prompt_token_ids == [13, 13, 13] for request in step.scheduled_new_reqs):
            raise RuntimeError("the planted bug")
        return super().execute_model(step, *args, **kwargs)
