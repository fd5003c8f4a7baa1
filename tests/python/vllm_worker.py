"""vLLM's CPU worker, with methods that a test can call in the worker's process."""

import dataclasses

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.cpu_worker import CPUWorker

from tilewise import _core


class Worker(CPUWorker):
    def __init__(self, *arguments, **keywords):
        # This binds memory to a NUMA node, and only vLLM's CPU build has it.
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        super().__init__(*arguments, **keywords)
        self.steps = []

    def execute_model(self, scheduler_output):
        before = _core.call_count()
        result = super().execute_model(scheduler_output)
        if tokens := list(scheduler_output.num_scheduled_tokens.values()):
            self.steps.append({"tokens": tokens, "calls": _core.call_count() - before})
        return result

    def take_steps(self):
        """For each step since the last call: its requests' new tokens, and its kernel calls."""
        steps, self.steps = self.steps, []
        return steps

    def pad_as_for_graphs(self, mode):
        """The runner then lays every step out as for the largest graph, but runs it eagerly."""
        runner = self.model_runner
        dispatch, prepare = runner.cudagraph_manager.dispatch, runner.model_state.prepare_attn
        padded = {"num_tokens": runner.max_num_tokens}
        if mode == "FULL":
            padded["num_reqs"] = runner.max_num_reqs
        self.padding_seen = set()

        def dispatch_padded(*arguments, **keywords):
            return dataclasses.replace(dispatch(*arguments, **keywords), **padded)

        def prepare_padded(batch, _, tables, slots, *arguments, **keywords):
            layers = prepare(batch, CUDAGraphMode[mode], tables, slots, *arguments, **keywords)
            if (slots == -1).any():
                self.padding_seen.add("slot -1")
            if any((layer.key_lengths == 0).any() for layer in layers.values()):
                self.padding_seen.add("length 0")
            return layers

        runner.cudagraph_manager.dispatch = dispatch_padded
        runner.model_state.prepare_attn = prepare_padded

    def padding(self):
        return self.padding_seen
