"""The fields of a SentencePiece model file that we read or write. Others pass through unchanged.

sentencepiece's own generated module needs protobuf 7, which Beam and TensorFlow do not allow.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # These are values of Piece.type.
UNIGRAM = 1  # This is a value of TrainerSpec.model_type.

# Each field of each message has its number, its type and its default.
_MESSAGES: dict[str, dict[str, tuple[int, str, str | None]]] = {
    "Piece": {"piece": (1, "string", None), "score": (2, "float", None), "type": (3, "int32", "1")},
    "TrainerSpec": {
        "model_type": (3, "int32", "1"),
        "vocab_size": (4, "int32", None),
        "byte_fallback": (35, "bool", None),
        "unk_id": (40, "int32", None),
        "bos_id": (41, "int32", None),
        "eos_id": (42, "int32", None),
        "pad_id": (43, "int32", None),
        "unk_piece": (45, "string", None),
        "bos_piece": (46, "string", None),
        "eos_piece": (47, "string", None),
        "pad_piece": (48, "string", None),
    },
    "NormalizerSpec": {
        "name": (1, "string", None),
        "precompiled_charsmap": (2, "bytes", None),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
    },
    "Model": {
        "pieces": (1, "Piece", None),
        "trainer_spec": (2, "TrainerSpec", None),
        "normalizer_spec": (3, "NormalizerSpec", None),
    },
}


def _model_class() -> Any:
    """Returns the protobuf class of a model file, in a descriptor pool of its own."""
    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece_subset.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind, default) in fields.items():
            message.field.add(
                name=name,
                number=number,
                label="LABEL_REPEATED" if name == "pieces" else "LABEL_OPTIONAL",
                type="TYPE_MESSAGE" if kind in _MESSAGES else f"TYPE_{kind.upper()}",
                type_name=f".{kind}" if kind in _MESSAGES else None,
                default_value=default,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


Model: Any = _model_class()
