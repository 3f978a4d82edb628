"""A faster reader of GGUF headers, which Transformers parses three times per model."""

import struct
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType

_ARRAY_HEADER, _STRING_HEADER = struct.Struct("=IQ"), struct.Struct("=Q")


class FastGGUFReader(GGUFReader):
    """The base class slices an `np.memmap` several times per token, which takes seconds."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data = np.asarray(self.data)
        item_code, count = _ARRAY_HEADER.unpack_from(data.data, orig_offs)
        item_type, offset = GGUFValueType(item_code), orig_offs + _ARRAY_HEADER.size
        items: list[np.ndarray] = []
        if item_type == GGUFValueType.STRING:
            for _ in range(count):
                start = offset + _STRING_HEADER.size
                offset = start + _STRING_HEADER.unpack_from(data.data, offset)[0]
                items.append(data[start:offset])
        elif item_type in self.gguf_scalar_to_np:
            values = np.frombuffer(data, self.gguf_scalar_to_np[item_type], count, offset)
            items, offset = list(values[:, None]), offset + values.nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        return offset - orig_offs, items, list(range(count)), [GGUFValueType.ARRAY, item_type]
