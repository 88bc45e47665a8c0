"""Makes a DTensor again where the state has none to fill, as for the moments of a fresh optimizer inside a wrapper."""

from functools import cached_property
from typing import Any

import torch

from iostall.checkpoint.blocks.layout import Item, describe_mesh
from iostall.checkpoint.state.objects import cannot_restore, live_instances, subclasses


class Meshes:
    def empty_like(self, key: str, item: Item) -> Any:
        """On the job's mesh that is the saved one, or else on its only mesh with the same dimensions."""
        alike = {form: mesh for form, mesh in self._live.items() if mesh.ndim == len(item.placements)}
        if item.mesh:
            alike = {form: mesh for form, mesh in alike.items() if form.dimension_names == item.mesh[0]}
        meshes = [mesh for form, mesh in alike.items() if form == item.mesh] or list(alike.values())
        if len(meshes) != 1:
            raise cannot_restore(key, "it was a DTensor, and the state has none to say how it is sharded now")
        return empty_on(meshes[0], item)

    @cached_property
    def _live(self) -> dict[Any, Any]:
        found = live_instances(subclasses(torch.distributed.device_mesh.DeviceMesh))
        return {describe_mesh(mesh): mesh for mesh in found if mesh.get_coordinate() is not None}


def empty_on(mesh: Any, item: Item) -> Any:
    from torch.distributed import tensor

    return tensor.empty(item.whole_shape, dtype=item.dtype, device_mesh=mesh, placements=item.placements)
