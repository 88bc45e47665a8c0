"""The objects of DeepSpeed, Megatron-LM and PyTorch's ZeRO, whose state_dict leaves out part of their state.

A ZeRO optimizer holds the master weights, and from stage 3 on the only copy of the parameters. So both are saved
through the engine, each rank its own partition.
"""

import sys
from typing import Any

import torch

from iostall.checkpoint.state import optimizers
from iostall.checkpoint.state.objects import Inventory, cannot_restore, cannot_save, has_class

ENGINE_KEY = "deepspeed"  # beside the keys of the engine's state_dict
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_USE_ENGINE = "put the engine that deepspeed.initialize returned into the state"


def is_engine(value: object) -> bool:
    return has_class(value, "deepspeed", "DeepSpeedEngine")


def is_deepspeed_optimizer(value: object) -> bool:
    """One that keeps master weights beside the optimizer that it wraps."""
    return has_class(value, "deepspeed", "DeepSpeedOptimizer")


def is_saved_by_engine(optimizer: Any, inventory: Inventory) -> bool:
    """Whether it is the wrapped or wrapping optimizer of an engine in the state."""
    for engine in filter(is_engine, inventory.modules.values()):
        is_its_own = optimizer is engine.optimizer or optimizer is getattr(engine, "basic_optimizer", None)
        if is_its_own and is_deepspeed_optimizer(engine.optimizer):
            return True
    return False


def problem_with_module(module: Any, inventory: Inventory | None) -> str | None:
    """Why a module that is not an engine cannot be saved or restored."""
    if "deepspeed" not in sys.modules:
        return None
    if inventory is not None:
        for engine in filter(is_engine, inventory.modules.values()):
            if any(module is part for part in engine.modules()):
                return None
    for parameter in module.parameters():
        if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
            return f"DeepSpeed ZeRO keeps its weights elsewhere; {_USE_ENGINE}"
    return None


def problem_with_optimizer(optimizer: Any) -> str | None:
    """Why an object with a state_dict cannot be saved."""
    if is_deepspeed_optimizer(optimizer):
        return f"it is a DeepSpeed optimizer, which is restored together with its model; {_USE_ENGINE}"
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if has_class(part, "megatron", "DistributedOptimizer"):
            return "the state_dict of Megatron-LM's DistributedOptimizer omits the moments; use Megatron's own save"
    return None


def partitioned_names(module: Any) -> set[str]:
    """The parameters for which a ZeRO-3 module's state_dict has only placeholders."""
    if "deepspeed" not in sys.modules:
        return set()
    parameters = module.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if hasattr(parameter, "ds_id")}


def own_partition(stateful: Any) -> Any:
    """What stands for an object with a state_dict on this rank. For most that is the object itself."""
    if has_class(stateful, "torch", "ZeroRedundancyOptimizer"):
        return _RedundancyPartition(stateful)
    return stateful


class _RedundancyPartition:
    """ZeroRedundancyOptimizer's own state_dict works on only one rank, and only after a collective."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        options = [{**group, "params": None} for group in self._optimizer.param_groups]
        return {"options": options, "partition": self._optimizer.optim.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "partition" not in state:  # a stored checkpoint of one rank has the consolidated state
            self._optimizer.load_state_dict(state)
            return
        optimizers.load_exactly(self._optimizer.optim, state["partition"])
        for group, options in zip(self._optimizer.param_groups, state["options"], strict=True):
            group.update({**options, "params": group["params"]})


class EngineState:
    """What a DeepSpeed engine holds beyond its module's state_dict. Saving it needs no collective."""

    def __init__(self, key: str, engine: Any) -> None:
        self._key = key
        self._engine = engine
        self.optimizer = engine.optimizer

    def contents(self) -> dict[str, Any]:
        if problem := self._problem():
            raise cannot_save(self._key, problem)
        contents = {
            "layout": self.layout(),
            "counters": {name: getattr(self._engine, name) for name in _COUNTERS},
            "partitions": self.partitions(),
            "helpers": self.helpers(),
        }
        if hasattr(self.optimizer, "state_dict"):
            contents["optimizer"] = self.optimizer.state_dict()
        return contents

    def layout(self) -> tuple[Any, ...]:
        """What decides how the parameters are laid into flat partitions. It must be the same at a restore."""
        engine = self._engine
        groups = []
        if engine.zero_optimization() and is_deepspeed_optimizer(self.optimizer):
            for group in engine._get_zero_param_shapes():
                groups.append([(name, tuple(shape)) for name, shape in group.items()])
        elif hasattr(self.optimizer, "param_groups"):
            inner_groups = [group["params"] for group in self.optimizer.param_groups]
            for parameters in getattr(self.optimizer, "fp16_groups", inner_groups):
                groups.append([(engine.param_names.get(tensor), tuple(tensor.shape)) for tensor in parameters])
        stage = int(engine.zero_optimization_stage())
        return stage, engine.dp_world_size if stage else None, groups

    def check_layout(self, saved: tuple[Any, ...]) -> None:
        stage, ranks, groups = self.layout()
        if (stage, ranks) != saved[:2]:
            here = f"stage {stage} on {ranks or 'any number of'} ranks"
            was = f"stage {saved[0]} on {saved[1] or 'any number of'} ranks"
            raise cannot_restore(self._key, f"it is ZeRO {here} here, and was {was}")
        if groups != saved[2]:
            raise cannot_restore(self._key, "its optimizer has other parameters, or has them in another order")

    def partitions(self) -> dict[str, Any]:
        """This rank's part of each ZeRO-3 parameter that has no master weight, such as a frozen one."""
        optimized = {id(tensor) for group in getattr(self.optimizer, "fp16_groups", []) for tensor in group}
        partitions = {}
        for name, parameter in self._engine.module.named_parameters():
            if hasattr(parameter, "ds_id") and id(parameter) not in optimized:
                partitions[name] = parameter.ds_tensor
        return partitions

    def helpers(self) -> dict[str, Any]:
        """The engine's other objects that have a state_dict."""
        engine = self._engine
        helpers = {}
        if engine.lr_scheduler is not None:
            helpers["lr_scheduler"] = engine.lr_scheduler
        if engine.random_ltd_enabled():
            helpers["random_ltd"] = engine.random_ltd_scheduler
        if engine.training_dataloader is not None and engine.curriculum_learning_enabled():
            helpers["data_sampler"] = engine.training_dataloader.data_sampler
        return helpers

    def load(self, optimizer_state: Any, counters: dict[str, int]) -> None:
        """All ranks call it together, once the module and the partitions are filled."""
        optimizer = self.optimizer
        if hasattr(optimizer, "checkpoint_event_prologue"):
            optimizer.checkpoint_event_prologue()
        elif hasattr(optimizer, "partition_all_parameters"):  # ZeRO-3 without an optimizer
            optimizer.partition_all_parameters()
        if optimizer_state is not None:
            load_optimizer(optimizer, optimizer_state)
        if hasattr(optimizer, "checkpoint_event_epilogue"):
            optimizer.checkpoint_event_epilogue()
        for name, count in counters.items():
            setattr(self._engine, name, count)

    def load_without_optimizer(self) -> None:
        """After only the module's weights were restored, the master weights must follow them."""
        if hasattr(self.optimizer, "refresh_fp32_params"):
            self.optimizer.refresh_fp32_params()

    def _problem(self) -> str | None:
        engine = self._engine
        if getattr(self.optimizer, "swap_optimizer", False) or getattr(self.optimizer, "param_swapper", None):
            return "DeepSpeed offloads it to NVMe; use engine.save_checkpoint"
        if getattr(self.optimizer, "elastic_checkpoint", False):
            return "DeepSpeed's elastic checkpoints are not supported; turn elastic_checkpoint off"
        for parameter in engine.module.parameters():
            partition = getattr(parameter, "ds_tensor", parameter)
            if partition.dtype != parameter.dtype or (partition is not parameter and not partition.numel()):
                return "DeepSpeed keeps its parameters quantized or on NVMe; use engine.save_checkpoint"
        if self._is_accumulating():
            return (
                "DeepSpeed is in the middle of accumulating gradients, which would be lost; call save and preempted "
                "only after the micro-step that updates the weights"
            )
        return None

    def _is_accumulating(self) -> bool:
        engine = self._engine
        if engine._is_gradient_accumulation_boundary is not None:  # the caller sets it, as Accelerate does
            return not engine._is_gradient_accumulation_boundary
        if hasattr(engine, "managed_gradient_accumulation") and not engine.managed_gradient_accumulation():
            return bool(engine._unmanaged_backward_count)
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def load_optimizer(optimizer: Any, state: Any) -> None:
    """ZeRO's loaders take a list of all ranks' states, and read only their own rank's."""
    if has_class(optimizer, "deepspeed", "ZeROOptimizer"):
        ranks = torch.distributed.get_world_size(optimizer.dp_process_group)
        optimizer.load_state_dict([state] * ranks, load_from_fp32_weights=True)
    else:
        optimizer.load_state_dict(state)
