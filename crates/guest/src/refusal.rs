//! Why the helper could not do something.

use std::{fmt::Display, io, path::Path};

use super::protocol::Message;

pub const ENOENT: i32 = 2;
pub const EIO: i32 = 5;
pub const EEXIST: i32 = 17;
pub const EXDEV: i32 = 18;
pub const ENOTDIR: i32 = 20;
pub const EISDIR: i32 = 21;
pub const EINVAL: i32 = 22;
pub const EROFS: i32 = 30;

#[derive(Debug)]
pub struct Refusal {
    pub errno: i32,
    pub cause: String,
    /// The program that was to be run is at fault.
    pub is_of_program: bool,
}

pub type Result<T> = std::result::Result<T, Refusal>;

pub fn refuse<T>(errno: i32, cause: String) -> Result<T> {
    Err(Refusal { errno, cause, is_of_program: false })
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        let text = error.to_string();
        let cause = text.split(" (os error").next().unwrap_or_default().into();
        Self { errno: error.raw_os_error().unwrap_or(EIO), cause, is_of_program: false }
    }
}

impl From<Refusal> for Message {
    fn from(Refusal { errno, cause, .. }: Refusal) -> Self {
        Self::Refused { errno, cause }
    }
}

pub trait Explain<T>: Sized {
    fn while_trying(self, what: impl Display) -> Result<T>;

    fn on(self, verb: &str, path: &Path) -> Result<T> {
        self.while_trying(format_args!("{verb} {path:?}"))
    }
}

impl<T> Explain<T> for io::Result<T> {
    fn while_trying(self, what: impl Display) -> Result<T> {
        self.map_err(Refusal::from)
            .map_err(|refusal| Refusal { cause: format!("cannot {what}: {}", refusal.cause), ..refusal })
    }
}
