//! The filters of `holdfast ps`, as Docker has them. Pure.

use std::{mem::discriminant, str::FromStr};

use base::text::{quoted, suggest};
use model::{image::Reference, sandbox::EndReason};
use strum::VariantNames;

use crate::cli::{run::anchored, sandbox::Row};

#[derive(Clone)]
pub enum Filter {
    Label(String, Option<String>),
    Name(String),
    Id(String),
    Owner(String),
    Ancestor(String),
    Status(&'static str),
    Exited(i32),
    Reason(String),
}

impl FromStr for Filter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) =
            text.split_once('=').ok_or("write KEY=VALUE, such as label=job=7 or status=exited")?;
        let unknown =
            |word: &str, known: &[&str]| format!("{} is not known; {}", quoted(word), suggest(word, known));
        Ok(match (key.trim().to_lowercase().as_str(), value.to_uppercase().as_str()) {
            ("label", _) => match value.split_once('=') {
                Some((name, value)) => Self::Label(name.into(), Some(value.into())),
                None => Self::Label(value.into(), None),
            },
            ("name", _) if value.contains(['|', '*', '+', '?', '[', '(', '{', '\\']) => {
                return Err("name takes a part of a name, with ^ or $ as the only patterns; repeat the filter for several".into());
            }
            ("name", _) => Self::Name(value.into()),
            ("id", _) => Self::Id(value.into()),
            ("owner", _) => Self::Owner(value.into()),
            ("ancestor" | "image", _) => Self::Ancestor(Reference::canonical(&anchored(value))),
            ("status" | "state", "CREATED" | "STARTING") => Self::Status("STARTING"),
            ("status" | "state", "RUNNING" | "ACTIVE") => Self::Status("ACTIVE"),
            ("status" | "state", "EXITED" | "STOPPED") => Self::Status("STOPPED"),
            ("status" | "state", "PAUSED") => Self::Status("PAUSED"),
            ("status" | "state", _) => {
                return Err(unknown(value, &["created", "running", "paused", "exited"]));
            }
            ("exited", _) => Self::Exited(value.parse().map_err(|_| "exited takes an exit code")?),
            ("reason", reason) if EndReason::VARIANTS.contains(&reason) => Self::Reason(reason.into()),
            ("reason", _) => return Err(unknown(value, EndReason::VARIANTS)),
            _ => {
                return Err(unknown(
                    key,
                    &["label", "name", "id", "owner", "ancestor", "status", "exited", "reason"],
                ));
            }
        })
    }
}

impl Filter {
    pub fn is_about_endings(&self) -> bool {
        matches!(self, Self::Status("STOPPED") | Self::Exited(_) | Self::Reason(_))
    }

    fn matches(&self, row: &Row) -> bool {
        match self {
            Self::Label(name, wanted) => {
                row.labels.get(name).is_some_and(|value| wanted.as_ref().is_none_or(|wanted| wanted == value))
            }
            Self::Name(pattern) => row.name.as_ref().is_some_and(|name| is_named(name, pattern)),
            Self::Id(start) => row.id.starts_with(start),
            Self::Owner(owner) => row.owner.as_ref() == Some(owner),
            Self::Ancestor(image) => Reference::canonical(&row.image) == *image,
            Self::Status("PAUSED") => row.paused,
            Self::Status(state) => row.state == *state,
            Self::Exited(code) => row.exit_code == Some(*code),
            Self::Reason(reason) => row.reason.as_ref() == Some(reason),
        }
    }
}

/// Any part of the name will do, unless the pattern is anchored with `^` or `$`.
fn is_named(name: &str, pattern: &str) -> bool {
    format!("^{name}$").contains(&pattern.replace("^/", "^"))
}

/// A row must have every label, and match one filter of each other kind.
pub fn passes(filters: &[Filter], row: &Row) -> bool {
    filters.iter().all(|filter| match filter {
        Filter::Label(..) => filter.matches(row),
        _ => filters.iter().any(|other| discriminant(other) == discriminant(filter) && other.matches(row)),
    })
}
