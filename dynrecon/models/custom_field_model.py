"""A field model in which users' modules replace some of the networks."""

from collections.abc import Mapping
from typing import Self

from torch import Tensor

from dynrecon.models.field_model import FieldModel
from dynrecon.networks.custom import NetworkFactory, build_custom_network, isolate_random_state
from dynrecon.utils.errors import InputError


class CustomFieldModel(FieldModel):
    """A file cannot hold the modules' code, so `Result.save` stores this type as frames."""

    initial_outputs: dict[str, Tensor]  # of each user's network, at fixed points

    def replace_networks(self, factories: Mapping[str, NetworkFactory], seed: int) -> None:
        """Replace each network that `factories` names with a user's module that has the same inputs and outputs."""
        device = self.device
        self.initial_outputs = {}
        with isolate_random_state(seed % 2**63, device):
            for name, factory in factories.items():
                architecture = self.architectures[name]
                self.networks[name], self.initial_outputs[name] = build_custom_network(
                    f"{name}_network", factory, len(architecture.bandwidths), architecture.output_count, device
                )
        if not any(parameter.requires_grad for parameter in self.networks["image"].parameters()):
            raise InputError("The module from image_network has no parameter that requires a gradient.")

    def copy_frozen(self) -> Self:
        return super().copy_frozen().eval()
