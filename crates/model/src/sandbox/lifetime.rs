//! How long a sandbox may run, and how long it may go unused. Pure.

use std::time::Duration;

use humantime::format_duration;
use serde::{Deserialize, Serialize};

use crate::config::{self, TimeLimit};

/// In a request, an absent limit takes the node's default, and zero asks for none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lifetime {
    /// From the workload's start.
    pub timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
}

/// A time as `90s` or `2h`, or a bare number of seconds.
pub fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let time = config::duration(&text.parse::<f64>().map_or_else(|_| text.into(), |_| format!("{text}s")))?;
    if time.is_zero() || time.as_secs() >= 1 {
        Ok(time)
    } else {
        Err("it must be at least 1s, or 0 for no limit".into())
    }
}

/// `key` is that of the ceiling.
fn allow(wanted: Duration, limit: TimeLimit, what: &str, key: &str) -> Result<Option<Duration>, String> {
    match limit.max {
        Some(max) if wanted.is_zero() || wanted > max => {
            Err(format!("on this node {what} is at most {}, which is sandbox.{key}", format_duration(max)))
        }
        _ => Ok(Some(wanted).filter(|wanted| !wanted.is_zero())),
    }
}

impl Lifetime {
    /// What a request comes to under the node's defaults and ceilings.
    pub fn resolve(self, node: &config::Sandbox) -> Result<Self, String> {
        let fallback = |limit: TimeLimit| limit.default.or(limit.max);
        Self { timeout: fallback(node.timeout), idle_timeout: fallback(node.idle_timeout) }
            .changed(self, node)
    }

    /// For a sandbox that has run for `age`. The timeout that is `wanted` counts from now.
    pub fn extended(self, wanted: Self, age: Duration, node: &config::Sandbox) -> Result<Self, String> {
        let whole_age = Duration::from_secs(age.as_secs() + 1);
        let timeout = wanted.timeout.map(|more| if more.is_zero() { more } else { whole_age + more });
        let with_age = |cause| format!("{cause}; it has run for {}", format_duration(whole_age));
        self.changed(Self { timeout, ..wanted }, node).map_err(with_age)
    }

    fn changed(self, wanted: Self, node: &config::Sandbox) -> Result<Self, String> {
        let timeout = |time| allow(time, node.timeout, "a sandbox's whole life", "max_timeout");
        let idle_timeout = |time| allow(time, node.idle_timeout, "the idle timeout", "max_idle_timeout");
        Ok(Self {
            timeout: wanted.timeout.map_or(Ok(self.timeout), timeout)?,
            idle_timeout: wanted.idle_timeout.map_or(Ok(self.idle_timeout), idle_timeout)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timeout(seconds: Option<u64>) -> Lifetime {
        Lifetime { timeout: seconds.map(Duration::from_secs), idle_timeout: None }
    }

    fn node(settings: &str) -> config::Sandbox {
        config::Config::parse("", &format!("[sandbox]\n{settings}")).unwrap().sandbox
    }

    #[test]
    fn the_default_fills_in_and_the_ceiling_cannot_be_got_around() {
        for (settings, asked, given) in [
            ("", None, Some(None)),
            ("", Some(5), Some(Some(5))),
            ("default_timeout = '9s'", None, Some(Some(9))),
            ("default_timeout = '9s'", Some(0), Some(None)),
            ("max_timeout = '9s'", None, Some(Some(9))),
            ("max_timeout = '9s'", Some(9), Some(Some(9))),
            ("max_timeout = '9s'", Some(10), None),
            ("max_timeout = '9s'", Some(0), None),
        ] {
            assert_eq!(
                timeout(asked).resolve(&node(settings)).ok(),
                given.map(timeout),
                "{settings} {asked:?}"
            );
        }
    }

    #[test]
    fn an_extension_counts_from_now_and_the_ceiling_from_the_start() {
        let extend = |more| {
            timeout(Some(30)).extended(
                timeout(more),
                Duration::from_millis(19_500),
                &node("max_timeout = '1m'"),
            )
        };
        assert_eq!([extend(None), extend(Some(40))], [Ok(timeout(Some(30))), Ok(timeout(Some(60)))]);
        assert!(extend(Some(41)).unwrap_err().contains("at most 1m, which is sandbox.max_timeout"));
    }

    #[test]
    fn times_as_people_type_them() {
        assert_eq!(
            ["90", " 90s", "1.5m", "1M 30S", "0"].map(|text| parse(text).unwrap().as_secs()),
            [90, 90, 90, 90, 0]
        );
        assert!(["-1", "", "soon", "5ms", "1e99", "nan"].iter().all(|text| parse(text).is_err()));
    }
}
