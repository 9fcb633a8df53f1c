"""A weighted mean of models, and the serialisation of every model type by its `kind`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from dynrecon.models.feature_grid_model import FeatureGridModel
from dynrecon.models.field_model import FieldModel
from dynrecon.models.frames import Frames
from dynrecon.models.keyframe_model import KeyframeModel
from dynrecon.models.region_model import RegionModel
from dynrecon.models.template_model import TemplateModel
from dynrecon.models.transport_model import TransportModel
from dynrecon.models.warped_frames import WarpedFrames
from dynrecon.scans.geometry import Volume
from dynrecon.utils.storage import add_key_prefix, select_by_prefix


@dataclass(frozen=True, eq=False)
class EnsembleModel:
    """The mean of `members`, weighted by `ensemble_weights`, which sum to 1."""

    kind: ClassVar[str] = "blend"

    members: tuple[Any, ...]
    ensemble_weights: tuple[float, ...]
    motion_index: int | None = None  # of the member whose motion it has; None takes the mean velocity

    @property
    def oversampling_factor(self) -> int:
        return max(getattr(member, "oversampling_factor", 1) for member in self.members)

    def _compute_weighted_mean(self, values: list[Tensor]) -> Tensor:
        weighted_values = (weight * value for weight, value in zip(self.ensemble_weights, values, strict=True))
        return sum(weighted_values, start=0 * values[0])

    def image(self, volume: Volume, time: float) -> Tensor:
        return self._compute_weighted_mean([member.image(volume, time) for member in self.members])

    def velocity(self, volume: Volume, time: float) -> Tensor:
        if self.motion_index is not None:
            return self.members[self.motion_index].velocity(volume, time)
        return self._compute_weighted_mean([member.velocity(volume, time) for member in self.members])

    def serialise(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the settings and named arrays that `deserialise` takes, without those of the members."""
        return {"shares": self.ensemble_weights, "motion_index": self.motion_index}, {}

    @classmethod
    def deserialise(cls, settings: dict[str, Any], arrays: dict[str, Tensor]) -> EnsembleModel:
        return cls(settings["members"], tuple(settings["shares"]), settings.get("motion_index"))


def get_motion_model(model: Any) -> Any:
    """Return the member that gives an ensemble its motion, or else `model` itself."""
    has_motion_member = isinstance(model, EnsembleModel) and model.motion_index is not None
    return model.members[model.motion_index] if has_motion_member else model


def get_detailed_model(model: Any) -> Any:
    """Return the inner member of a region's model, or else `model` itself."""
    return model.inner if isinstance(model, RegionModel) else model


MODEL_TYPES: dict[str, Any] = {
    model_type.kind: model_type
    for model_type in (
        EnsembleModel,
        WarpedFrames,
        FeatureGridModel,
        FieldModel,
        Frames,
        KeyframeModel,
        RegionModel,
        TemplateModel,
        TransportModel,
    )
}


def is_serialisable(model: Any) -> bool:
    """Return whether `deserialise_model` can construct `model`, which it cannot for a user's type."""
    return type(model) in MODEL_TYPES.values() and all(map(is_serialisable, getattr(model, "members", ())))


def serialise_model(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the settings and named arrays that `deserialise_model` takes."""
    settings, arrays = model.serialise()
    for index, member in enumerate(getattr(model, "members", ())):
        member_settings, member_arrays = serialise_model(member)
        settings.setdefault("members", []).append(member_settings)
        arrays |= add_key_prefix(str(index), member_arrays)
    return {"kind": model.kind, **settings}, arrays


def deserialise_model(settings: dict[str, Any], arrays: dict[str, Tensor]) -> Any:
    """Construct a model of the type that `settings["kind"]` names."""
    members = tuple(
        deserialise_model(member_settings, select_by_prefix(str(index), arrays))
        for index, member_settings in enumerate(settings.get("members", ()))
    )
    return MODEL_TYPES[settings["kind"]].deserialise(settings | {"members": members}, arrays)
