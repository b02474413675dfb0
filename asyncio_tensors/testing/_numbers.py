"""What kind of number a dtype holds, for the dtypes of ml_dtypes too."""

from contextlib import suppress
from typing import Any

import ml_dtypes

from .._core.dtypes import DType, is_extension

finfo: Any = ml_dtypes.finfo
iinfo: Any = ml_dtypes.iinfo


def kind_of(dtype: DType) -> str:
    """As `dtype.kind`, which says nothing useful of bfloat16 or int4."""
    if dtype.names is not None or not is_extension(dtype):
        return dtype.kind
    with suppress(ValueError):
        return "i" if iinfo(dtype).min < 0 else "u"
    with suppress(ValueError):
        return "f" if finfo(dtype).dtype == dtype else "c"
    return "V"
