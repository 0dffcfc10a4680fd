"""Convert a directory of images to a `Dataset`."""

from typicality.core.arrays import ChunkedArray
from typicality.core.labels import as_ids, as_labels
from typicality.errors import InputError
from typicality.request.files import FileSelection
from typicality_service.inputs.converters.context import ConverterContext
from typicality_service.inputs.dataset import Dataset
from typicality_service.inputs.encoders.images import ImageSource, encode_images
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.inheritance import get_key_columns
from typicality_service.inputs.metadata import describe_input
from typicality_service.inputs.readers.image_directory import find_classes
from typicality_service.inputs.tables.spec import ColumnSpec


def convert_image_directory(files: FileSelection, context: ConverterContext) -> Dataset:
    """The labels are the names of the subdirectories, and the ids are the paths relative to the root."""
    root, paths = files.root, files.paths
    classes = find_classes(paths, context.base.label_names, skip_splits=context.base.input_version > 1)
    if get_key_columns(context.request):
        raise InputError(
            "a directory of images has no columns for labels= or ids= to name: its subdirectories are the "
            "labels, and the file paths are the ids"
        )
    labels = None if classes is None else as_labels(classes)

    def read_image(row: int) -> ImageSource:
        # An unbuffered `open` of a string has less overhead per file than `Path.read_bytes`.
        with (
            translate_read_errors(f"the image {paths[row]}"),
            open(f"{root}/{paths[row]}", "rb", buffering=0) as file,  # noqa: PTH123
        ):
            return ImageSource(paths[row], file.read())

    spec = context.base.get_first_spec(ColumnSpec("image", "image"))
    spec, vectors = encode_images(len(paths), read_image, spec, context.encoder_context)
    return Dataset.from_encoded(ChunkedArray(vectors), describe_input([spec]), labels, as_ids(paths))
