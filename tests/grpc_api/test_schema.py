"""Our schema is the protocol's, and the descriptor that is served is that of the schema."""

import subprocess
import sys
from importlib import resources
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from saltern.contracts.openengine import schema

FOLDER = resources.files("saltern.contracts.openengine")


def compiled(data):
    (file,) = FileDescriptorSet.FromString(data).file
    return file


def spelled(message, field):
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    label = "*" if field.label == field.LABEL_REPEATED else ""
    if field.HasField("oneof_index"):
        label = "?" if field.proto3_optional else "|" + message.oneof_decl[field.oneof_index].name
    return f"{field.number}:{field.name}:{field.type_name.rpartition('.')[2] or scalar}{label}"


def test_every_number_name_and_type_is_the_protocols():
    file = compiled(FOLDER.joinpath("openengine.binpb").read_bytes())
    ours = [
        *(["message", m.name, *(spelled(m, f) for f in m.field)] for m in file.message_type),
        *(["enum", e.name, *(f"{v.number}:{v.name}" for v in e.value)] for e in file.enum_type),
    ]
    for method in schema.METHODS.values():
        kinds = (method.request.DESCRIPTOR.name, method.response.DESCRIPTOR.name)
        ours.append(["rpc", method.path, *kinds, "stream" if method.streams else "unary"])
    lines = Path(__file__).with_name("wire.txt").read_text().splitlines()
    assert sorted(ours) == sorted(line.split() for line in lines if not line.startswith("#"))


def test_the_descriptor_was_compiled_from_the_schema(tmp_path):
    fresh = tmp_path / "fresh.binpb"
    protoc = ["-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={fresh}", "openengine.proto"]
    subprocess.run([sys.executable, *protoc], cwd=str(FOLDER), check=True)
    assert compiled(fresh.read_bytes()) == compiled(
        FOLDER.joinpath("openengine.binpb").read_bytes()
    )
