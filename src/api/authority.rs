//! Lets grpcio talk over a Unix socket. Pure.
//!
//! It names the server by the socket's escaped path, such as `run%2Fholdfast%2Fagent.sock`, and
//! the HTTP/2 library refuses a `%` there. The name is not used, so each `%` becomes a `-` as it
//! passes. That changes no length, so both sides' header tables stay in step.

const PREFACE_BYTES: usize = 24;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
/// The field's name with its length, as grpcio spells it out.
const NAME: &[u8] = b"\x0a:authority";

#[derive(Default)]
enum Field {
    /// This much of the name has been seen.
    Name(usize),
    #[default]
    Elsewhere,
    Length,
    /// A length of 127 or more has a second byte.
    LongLength,
    Value(usize),
}

pub struct Mender {
    /// The next frame's header, as far as it has come.
    header: Vec<u8>,
    /// What is left of the preface or of a frame's payload, and whether that holds headers.
    left: (usize, bool),
    field: Field,
}

impl Default for Mender {
    fn default() -> Self {
        Self { header: Vec::new(), left: (PREFACE_BYTES, false), field: Field::Elsewhere }
    }
}

impl Mender {
    /// Takes the client's bytes in their order, in pieces of any size.
    pub fn mend(&mut self, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let (left, holds_headers) = self.left;
            let wanted = if left > 0 { left } else { 9 - self.header.len() };
            let (piece, rest) = bytes.split_at_mut(wanted.min(bytes.len()));
            if left == 0 {
                self.header.extend(&*piece);
                if let [a, b, c, kind, _, _, _, _, _] = self.header[..] {
                    self.left =
                        (u32::from_be_bytes([0, a, b, c]) as usize, kind == HEADERS || kind == CONTINUATION);
                    self.header.clear();
                }
            } else {
                self.left.0 -= piece.len();
                piece.iter_mut().take_while(|_| holds_headers).for_each(|byte| self.step(byte));
            }
            bytes = rest;
        }
    }

    fn step(&mut self, byte: &mut u8) {
        self.field = match (std::mem::take(&mut self.field), *byte) {
            (Field::Name(seen), next) if next == NAME[seen] => {
                if seen + 1 == NAME.len() {
                    Field::Length
                } else {
                    Field::Name(seen + 1)
                }
            }
            (Field::Length, 127) => Field::LongLength,
            // With the top bit set, the value is compressed, and is left alone.
            (Field::Length, length @ 1..127) => Field::Value(length.into()),
            (Field::LongLength, more @ ..128) => Field::Value(127 + usize::from(more)),
            (Field::Value(left), found) => {
                *byte = if found == b'%' { b'-' } else { found };
                if left > 1 { Field::Value(left - 1) } else { Field::Elsewhere }
            }
            (_, first) if first == NAME[0] => Field::Name(1),
            _ => Field::Elsewhere,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_authority_changes_wherever_the_bytes_are_cut() {
        let frame = |kind, payload: &[u8]| {
            [&[0, 0, u8::try_from(payload.len()).unwrap(), kind, 4, 0, 0, 0, 1], payload].concat()
        };
        let stream = |value: &[u8]| {
            let field = |value: &[u8]| [b"@\x0a:authority\x05", value, b"@\x01x\x01%"].concat();
            [
                vec![b'%'; PREFACE_BYTES],
                frame(4, b""),
                frame(0, &field(b"a%2Fb")),
                frame(HEADERS, &field(value)),
            ]
            .concat()
        };
        for size in 1..=stream(b"a%2Fb").len() {
            let (mut bytes, mut mender) = (stream(b"a%2Fb"), Mender::default());
            bytes.chunks_mut(size).for_each(|piece| mender.mend(piece));
            assert_eq!(bytes, stream(b"a-2Fb"));
        }
    }
}
