"""BytePS's compression argument: narrower types for tensors on their way."""

from collections.abc import Callable
from typing import Any, Protocol


class Compressor(Protocol):
    """The ranks' compressed tensors are summed as they are."""

    def compress(self, tensor: Any, /) -> tuple[Any, Any]: ...

    def decompress(self, tensor: Any, ctx: Any, /) -> Any: ...


def check_compressor(compression: object) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise ValueError(
            f"compression is {compression!r}; give Compression.none or Compression.fp16, or name a "
            "compressor such as 'onebit' in compression_params"
        )


class Unchanged:
    def compress(self, tensor: Any) -> tuple[Any, None]:
        return tensor, None

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor


class Cast:
    """Casts floating-point tensors, and leaves others alone."""

    def __init__(
        self, dtype: Any, is_floating: Callable[[Any], bool], cast: Callable[[Any, Any], Any]
    ) -> None:
        self._dtype, self._is_floating, self._cast = dtype, is_floating, cast

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        if not self._is_floating(tensor.dtype):
            return tensor, None
        return self._cast(tensor, self._dtype), tensor.dtype

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else self._cast(tensor, ctx)
