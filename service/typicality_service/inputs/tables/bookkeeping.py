"""Recognize the columns that number the rows or hold a tokenizer's output, which are not features."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from typicality.core.labels import is_whole
from typicality_service.inputs.cells import Column
from typicality_service.inputs.tables.kinds import is_list_type

# pandas and R write row numbers with an empty name, which pandas reads back as "Unnamed: 0".
INDEX_NAME = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__|__null_dask_index__")
# SuperGLUE's `idx` is a struct.
IDX_NAME = re.compile(r"(?i)(\w+_)?idx(\.\w+)?")
ROW_NUMBER_NAME = re.compile(r"(?i)_*(index|id|level_0|(row|example|sample)_?(id|index|num|number|nr|no)?)_*")
MAX_ROW_NUMBER_SPARSITY = 100  # unsorted row numbers are at most this multiple of the row count
TOKENIZER_NAME = re.compile(
    r"(\w+[_.])?(input_ids|attention_mask|token_type_ids|position_ids|word_ids|special_tokens_mask"
    r"|offset_mapping|completion_mask|assistant_masks)(_\w+)?"
)
# These names are a tokenizer's only beside its other columns.
TOKENIZER_SCALAR_NAMES = ("length", "seq_lengths", "overflow_to_sample_mapping", "num_truncated_tokens")
TOKENIZER_LIST_NAMES = ("labels", "tokens_mask", "overflowing_tokens")


def find_row_number_columns(columns: Mapping[str, Column]) -> list[str]:
    return [name for name, column in columns.items() if _is_row_number_column(name, column)]


def find_tokenizer_columns(columns: Mapping[str, Column]) -> list[str]:
    list_names = [name for name, column in columns.items() if is_list_type(column.type)]
    names = [name for name in list_names if TOKENIZER_NAME.fullmatch(name)]
    if not names:
        return []
    names += [name for name in list_names if name in TOKENIZER_LIST_NAMES]
    return names + [name for name in columns if name in TOKENIZER_SCALAR_NAMES]


def _is_row_number_column(name: str, column: Column) -> bool:
    if not (IDX_NAME.fullmatch(name) or ROW_NUMBER_NAME.fullmatch(name)):
        return False
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return False
    values = column.drop_null().to_numpy()
    if not is_whole(values):  # a spreadsheet may save 1 as 1.0
        return False
    if name.lower().partition(".")[0] == "idx":
        return True
    if column.null_count:
        return False
    if (values[1:] > values[:-1]).all():
        return True
    is_dense = values.min() >= 0 and values.max() <= MAX_ROW_NUMBER_SPARSITY * len(values)
    return bool(is_dense and pc.count_distinct(column).as_py() == len(values))
