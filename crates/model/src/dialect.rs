//! Axern's dialects, and which one a client is answered in. Pure.
//!
//! Later versions of the wire reuse field numbers, and no client says which version it is. So each
//! request is a sign that rules some dialects out, and the rest is assumed.

use std::str::FromStr;

use base::text::quoted;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, VariantArray)]
pub enum Dialect {
    /// 0.7.0. The node's own form only adds to it.
    #[default]
    A,
    /// 0.8.0 to 0.9.1.
    B,
    /// 0.10.0 to 0.12.1.
    C,
}

impl Dialect {
    /// That of a product `axern-sdk/VERSION` in a user agent.
    pub fn of_user_agent(user_agent: &str) -> Option<Self> {
        user_agent.split(' ').find_map(|product| product.strip_prefix("axern-sdk/")?.parse().ok())
    }
}

/// By its letter, or by a version of the SDK.
impl FromStr for Dialect {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.to_lowercase();
        match name.strip_prefix('v').unwrap_or(&name).split('.').collect::<Vec<_>>()[..] {
            ["a"] | ["0", "7"] | ["0", "7", _] => Ok(Self::A),
            ["b"] | ["0", "8" | "9"] | ["0", "8" | "9", _] => Ok(Self::B),
            ["c"] | ["0", "10" | "11" | "12"] | ["0", "10" | "11" | "12", _] => Ok(Self::C),
            _ => Err(format!(
                "{} is not a dialect; write A, B or C, or in quotes a version of the SDK from 0.7.0 to 0.12.1",
                quoted(text)
            )),
        }
    }
}

/// The dialects that a client may be speaking.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Candidates(u8);

impl Default for Candidates {
    fn default() -> Self {
        Dialect::VARIANTS.iter().copied().collect()
    }
}

impl FromIterator<Dialect> for Candidates {
    fn from_iter<I: IntoIterator<Item = Dialect>>(dialects: I) -> Self {
        Self(dialects.into_iter().fold(0, |bits, dialect| bits | 1 << dialect as u8))
    }
}

impl Candidates {
    pub fn iter(self) -> impl Iterator<Item = Dialect> {
        Dialect::VARIANTS.iter().copied().filter(move |dialect| self.has(*dialect))
    }

    fn has(self, dialect: Dialect) -> bool {
        self.0 & 1 << dialect as u8 != 0
    }

    pub fn is_settled(self) -> bool {
        self.0.count_ones() == 1
    }

    /// A sign that contradicts the earlier ones replaces them, since a proxy may carry several clients.
    pub fn after(self, sign: Self) -> Self {
        Some(Self(self.0 & sign.0)).filter(|both| both.0 != 0).unwrap_or(sign)
    }

    /// For an environment or a run that was `made` in one dialect. A tells nothing, since the
    /// command line makes everything in it.
    pub fn choose(self, made: Dialect, assumed: Dialect) -> Dialect {
        let preferred = Some(made).filter(|made| *made != Dialect::A).into_iter().chain([assumed]);
        preferred.chain(self.iter()).find(|dialect| self.has(*dialect)).unwrap_or(assumed)
    }
}

#[cfg(test)]
mod tests {
    use super::{Dialect::*, *};

    fn of(dialects: &[Dialect]) -> Candidates {
        dialects.iter().copied().collect()
    }

    #[test]
    fn a_sign_comes_before_the_maker_and_the_maker_before_the_setting() {
        let unknown = Candidates::default();
        assert_eq!([A, B, C].map(|made| unknown.choose(made, A)), [A, B, C]);
        assert_eq!([A, B, C].map(|made| unknown.choose(made, B)), [B, B, C]);
        assert_eq!([A, B, C].map(|assumed| of(&[A, B]).choose(C, assumed)), [A, B, A]);
        assert_eq!([A, B, C].map(|made| of(&[C]).choose(made, A)), [C; 3]);
        assert_eq!(of(&[B, C]).choose(A, A), B);
    }

    #[test]
    fn signs_add_up_unless_they_contradict() {
        assert_eq!(of(&[A, B]).after(of(&[B, C])), of(&[B]));
        assert_eq!(of(&[C]).after(Candidates::default()), of(&[C]));
        assert_eq!(of(&[C]).after(of(&[A, B])), of(&[A, B]));
    }

    #[test]
    fn a_dialect_is_named_by_letter_or_version() {
        assert_eq!(
            ["a", "0.7.0", "B", "0.9", "v0.12.1"].map(|name| name.parse().ok()),
            [A, A, B, B, C].map(Some)
        );
        assert!(["0.1", "0.13.0", "", "D"].iter().all(|name| name.parse::<Dialect>().is_err()));
        assert_eq!(Dialect::of_user_agent("axern-sdk/0.9.1 grpc-python/1.86.1"), Some(B));
        assert_eq!(Dialect::of_user_agent("grpc-python/1.86.1"), None);
    }
}
