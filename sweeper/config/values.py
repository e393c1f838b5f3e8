"""The kinds of value that job keys take."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Whole = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0, lt=2**53)]
Count = Annotated[Whole, Field(ge=1)]
Amount = Annotated[float, BeforeValidator(_refuse_bool), Field(ge=0, allow_inf_nan=False)]
Seconds = Annotated[Amount, Field(gt=0)]
Share = Annotated[Amount, Field(gt=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]


class JobSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)
