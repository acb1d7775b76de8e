//! The channel between the shim and the helper.
//!
//! A frame is a kind byte, a 32-bit length and that many bytes of fields. A field is a 32-bit
//! length and text. Numbers are little-endian in lengths, and decimal in fields.

use std::io::{self, Read, Write};

pub const VERSION: u32 = 1;
/// Above the kernel's limit on arguments and environment together.
const MAX_FRAME_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Workload {
    pub argv: Vec<String>,
    /// `NAME=VALUE` pairs.
    pub env: Vec<String>,
    pub cwd: String,
    pub user: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    /// From the helper, once the sandbox has booted.
    Hello {
        version: u32,
    },
    Start(Workload),
    Started,
    Failed(String),
    Signal(i32),
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "malformed or oversized message")
}

fn prefixed(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let length =
        u32::try_from(bytes.len()).ok().filter(|_| bytes.len() <= MAX_FRAME_BYTES).ok_or_else(malformed)?;
    Ok([&length.to_le_bytes(), bytes].concat())
}

fn read_prefixed(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    let mut bytes = Vec::new();
    if length > MAX_FRAME_BYTES || from.take(length as u64).read_to_end(&mut bytes)? != length {
        return Err(malformed());
    }
    Ok(bytes)
}

impl Message {
    pub fn write(&self, to: &mut impl Write) -> io::Result<()> {
        let (kind, fields) = match self {
            Self::Hello { version } => (1, vec![version.to_string()]),
            Self::Start(Workload { argv, env, cwd, user }) => {
                (2, [&[cwd.clone(), user.clone(), argv.len().to_string()], &argv[..], &env[..]].concat())
            }
            Self::Started => (3, Vec::new()),
            Self::Failed(cause) => (4, vec![cause.clone()]),
            Self::Signal(signal) => (5, vec![signal.to_string()]),
        };
        let body =
            fields.iter().map(|field| prefixed(field.as_bytes())).collect::<io::Result<Vec<_>>>()?.concat();
        to.write_all(&[vec![kind], prefixed(&body)?].concat())
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut kind = [0];
        from.read_exact(&mut kind)?;
        let body = read_prefixed(from)?;
        let (mut rest, mut fields) = (&body[..], Vec::new());
        while !rest.is_empty() {
            fields.push(String::from_utf8(read_prefixed(&mut rest)?).map_err(|_| malformed())?);
        }
        Self::from_fields(kind[0], &fields).ok_or_else(malformed)
    }

    fn from_fields(kind: u8, fields: &[String]) -> Option<Self> {
        Some(match (kind, fields) {
            (1, [version, ..]) => Self::Hello { version: version.parse().ok()? },
            (2, [cwd, user, count, lists @ ..]) => {
                let (argv, env) = lists.split_at_checked(count.parse().ok()?)?;
                Self::Start(Workload {
                    argv: argv.to_vec(),
                    env: env.to_vec(),
                    cwd: cwd.clone(),
                    user: user.clone(),
                })
            }
            (3, []) => Self::Started,
            (4, [cause]) => Self::Failed(cause.clone()),
            (5, [signal]) => Self::Signal(signal.parse().ok()?),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_message_survives_whole_and_no_prefix_of_it_is_accepted(argv: Vec<String>, cwd: String, cut: usize) {
            let message = Message::Start(Workload { argv, env: vec!["A=b".into()], cwd, user: String::new() });
            let mut bytes = Vec::new();
            message.write(&mut bytes).unwrap();
            assert_eq!(Message::read(&mut &bytes[..]).unwrap(), message);
            assert!(Message::read(&mut &bytes[..cut % bytes.len()]).is_err());
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_unread() {
        assert!(Message::read(&mut [4, 255, 255, 255, 255].chain(io::repeat(0))).is_err());
    }
}
