"""Calling whatever a server says that it serves, and messages for which no package has a class."""

import grpc
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    empty_pb2,
    json_format,
    message_factory,
    wrappers_pb2,
)
from google.protobuf.unknown_fields import UnknownFieldSet

REFLECT = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"


def encode(*fields):
    """Each is a field's number, and a string or a message's bytes."""
    encoded = b""
    for number, value in fields:
        value = value.encode() if isinstance(value, str) else value
        # A message whose first field has this value, but for the tag.
        encoded += bytes([number << 3 | 2]) + wrappers_pb2.BytesValue(value=value).SerializeToString()[1:]
        encoded += b"" if value else b"\0"
    return encoded


def values(message, number, *deeper):
    """Of the field with this number, or of a field within it."""
    found = [
        one.data for one in UnknownFieldSet(empty_pb2.Empty.FromString(message)) if one.field_number == number
    ]
    return [value for one in found for value in values(one, *deeper)] if deeper else found


class Reflected:
    """`methods` has every call that the server lists, as SERVICE/METHOD without the package."""

    def __init__(self, channel):
        self.channel, self._pool, self._known = channel, descriptor_pool.DescriptorPool(), set()
        self.methods = {}
        for name in map(bytes.decode, values(self._ask(7, ""), 6, 1, 1)):
            self._add(self._ask(4, name))
            service = self._pool.FindServiceByName(name)
            self.methods |= {f"{service.name}/{method.name}": method for method in service.methods}

    def _ask(self, question, text):
        return next(self.channel.stream_stream(REFLECT)(iter([encode((question, text))]), timeout=30))

    def _add(self, reply):
        for file in map(descriptor_pb2.FileDescriptorProto.FromString, values(reply, 4, 1)):
            for name in file.dependency:
                if name not in self._known:
                    self._add(self._ask(3, name))
            self._known.add(file.name)
            self._pool.Add(file)

    def stream(self, name, request):
        """On the wire, any call is a stream of requests and one of replies."""
        method = self.methods[name]
        asked, told = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        call = self.channel.stream_stream(
            f"/{method.containing_service.full_name}/{method.name}", asked.SerializeToString, told.FromString
        )
        return call(iter([json_format.ParseDict(request, asked())]), timeout=120)

    def one(self, name, /, **request):
        [reply] = self.stream(name, request)
        return reply

    def outcome(self, name, request):
        """The name of the code, and the error's message or all of the replies as text."""
        try:
            return "OK", "".join(map(str, self.stream(name, request)))
        except grpc.RpcError as error:
            return error.code().name, error.details()
