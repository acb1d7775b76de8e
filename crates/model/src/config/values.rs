//! Parsers for single settings. Each takes trimmed text, and says what it expected.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    path::{Component, PathBuf},
    str::FromStr,
    time::Duration,
};

use base::{
    quantity::{format_bytes, parse_bytes},
    text::quoted,
};
use ipnet::Ipv4Net;

use crate::{capability::Extension, policy::address::PROTECTED};

type Parsed<T> = Result<T, String>;

/// An empty value turns the setting off.
pub fn optional<T>(parse: impl Fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |text| (!text.is_empty()).then(|| parse(text)).transpose()
}

pub fn word(text: &str) -> Parsed<String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.:[]".contains(c);
    if text.is_empty() || text.len() > 253 || !text.chars().all(plain) {
        return Err(format!("{} must be a name of letters, digits and - _ . :", quoted(text)));
    }
    Ok(text.to_lowercase())
}

pub fn node_id(text: &str) -> Parsed<String> {
    let id = word(text).ok().filter(|id| !id.contains([':', '[', ']']));
    id.ok_or_else(|| format!("{} must be 1 to 253 letters, digits and - _ .", quoted(text)))
}

pub fn path(text: &str) -> Parsed<PathBuf> {
    if !text.starts_with('/') || text.contains(char::is_control) {
        return Err(format!("{} must be an absolute path", quoted(text)));
    }
    Ok(PathBuf::from(text).components().collect())
}

pub fn state_dir(text: &str) -> Parsed<PathBuf> {
    let dir = path(text)?;
    dir.parent().map(|_| dir.clone()).ok_or_else(|| "the agent needs a directory of its own, not /".into())
}

pub fn socket(text: &str) -> Parsed<PathBuf> {
    if text.len() > 107 {
        return Err(format!("a socket's path holds at most 107 bytes, and this one has {}", text.len()));
    }
    path(text)
}

pub fn program(text: &str) -> Parsed<PathBuf> {
    if text.is_empty() || text.contains('/') { path(text) } else { Ok(text.into()) }
}

/// A group's path below the cgroup mount, with or without that mount in front.
pub fn cgroup(text: &str) -> Parsed<PathBuf> {
    let full = path(text)?;
    let relative = full.strip_prefix("/sys/fs/cgroup").or_else(|_| full.strip_prefix("/")).unwrap_or(&full);
    if relative.as_os_str().is_empty() || relative.components().any(|part| part == Component::ParentDir) {
        return Err(format!("{} must name a group below the cgroup root", quoted(text)));
    }
    Ok(relative.to_owned())
}

pub fn flag(text: &str) -> Parsed<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{} must be true or false", quoted(text))),
    }
}

pub fn number<T: FromStr + PartialOrd + fmt::Display>(
    range: RangeInclusive<T>,
) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            format!("{} must be a whole number from {} to {}", quoted(text), range.start(), range.end())
        })
    }
}

/// For a size that is set by default, since an empty variable counts as unset.
pub fn size_or_off(least: u64) -> impl Fn(&str) -> Parsed<Option<u64>> {
    // Zero is a size, and too small.
    move |text| if text != "0" && flag(text) == Ok(false) { Ok(None) } else { optional(size(least))(text) }
}

pub fn size(least: u64) -> impl Fn(&str) -> Parsed<u64> {
    move |text| match parse_bytes(text)? {
        bytes if bytes < least => {
            Err(format!("{} is below the least value, {}", quoted(text), format_bytes(least)))
        }
        bytes => Ok(bytes),
    }
}

/// The kernel takes no quota below 1 ms in each 100.
pub fn check_cpu_limit(milli: u64) -> Parsed<()> {
    (10..=10_000_000)
        .contains(&milli)
        .then_some(())
        .ok_or_else(|| "a CPU limit runs from 0.01 to 10000".into())
}

pub fn duration(text: &str) -> Parsed<Duration> {
    let ten_years = Duration::from_secs(10 * 365 * 24 * 3600);
    let time = humantime::parse_duration(&text.to_lowercase()).ok().filter(|time| *time <= ten_years);
    time.ok_or_else(|| {
        format!("{} must be a time such as 90s, 30m or 24h, of at most ten years", quoted(text))
    })
}

pub fn time_limit(text: &str) -> Parsed<Duration> {
    Some(duration(text)?).filter(|time| time.as_secs() >= 1).ok_or_else(|| "it must be at least 1s".into())
}

pub fn listen_address(text: &str) -> Parsed<SocketAddr> {
    let address = text.to_lowercase().replace("localhost:", "127.0.0.1:").parse::<SocketAddr>().ok();
    address.filter(|address| address.port() != 0).ok_or_else(|| {
        format!("{} must be an address and a port, such as 127.0.0.1:25000 or 0.0.0.0:25000", quoted(text))
    })
}

pub fn host_and_port(text: &str) -> Parsed<String> {
    let is_whole =
        |(host, port): (&str, &str)| !host.is_empty() && port.parse::<std::num::NonZeroU16>().is_ok();
    let address = word(text).ok().filter(|address| address.rsplit_once(':').is_some_and(is_whole));
    address.ok_or_else(|| format!("{} must be of the form HOST:PORT", quoted(text)))
}

/// A port of the loopback, an address with a port, or `off`.
pub fn monitoring_address(text: &str) -> Parsed<Option<SocketAddr>> {
    if text.is_empty() || flag(text) == Ok(false) {
        return Ok(None);
    }
    let address = listen_address(text).or_else(|_| listen_address(&format!("127.0.0.1:{text}")));
    address.map(Some).map_err(|_| {
        format!("{} must be a port, an address such as 127.0.0.1:9477 or 0.0.0.0:9477, or off", quoted(text))
    })
}

/// Docker Hub has several names.
pub fn canonical_registry(host: &str) -> String {
    match host.to_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com" => "docker.io".into(),
        other => other.into(),
    }
}

pub fn mirrors(registry: &str, list: &str) -> Parsed<(String, Vec<String>)> {
    let mirror = |text: &str| {
        let lower = text.trim_end_matches('/').to_lowercase();
        if lower.starts_with("http://") {
            return Err(
                "write a plain-HTTP mirror with no scheme, and list it in images.insecure_registries".into(),
            );
        }
        let place = lower.strip_prefix("https://").unwrap_or(&lower);
        match place.split('/').all(|part| word(part).is_ok() && !part.starts_with('.')) {
            true => Ok(place.to_owned()),
            false => Err(format!("{} must be of the form HOST[:PORT][/PREFIX]", quoted(text))),
        }
    };
    let mirrors = list.split([' ', '\t', ',']).filter(|text| !text.is_empty()).map(mirror);
    Ok((canonical_registry(&word(registry)?), mirrors.collect::<Parsed<_>>()?))
}

pub fn log_level(text: &str) -> Parsed<tracing::Level> {
    text.parse().map_err(|_| format!("{} must be error, warn, info, debug or trace", quoted(text)))
}

pub fn label(name: &str, value: &str) -> Parsed<(String, String)> {
    if name.is_empty() || name.len() > 317 || value.len() > 256 {
        return Err("a label needs a name of at most 317 bytes and a value of at most 256".into());
    }
    Ok((name.to_owned(), value.to_owned()))
}

pub fn nested_virtualization(domain: &str) -> Parsed<Extension> {
    Extension::new(&format!("{domain}/nested-virtualization"), "true")
}

pub fn subnet(text: &str) -> Parsed<Ipv4Net> {
    let net = text.parse::<Ipv4Net>().ok().filter(|net| (16..=28).contains(&net.prefix_len()));
    let net = net.ok_or_else(|| format!("{} must be an IPv4 prefix from /16 to /28", quoted(text)))?.trunc();
    let general = ipnet::IpNet::V4(net);
    match PROTECTED.iter().find(|range| range.contains(&general) || general.contains(*range)) {
        Some(range) => Err(format!("{net} overlaps the protected range {range}")),
        None => Ok(net),
    }
}

pub fn resolver(text: &str) -> Parsed<SocketAddr> {
    let with_port =
        text.parse().or_else(|_| text.parse::<IpAddr>().map(|address| SocketAddr::new(address, 53)));
    with_port.map_err(|_| {
        format!("{} must be an address, such as 198.51.100.53 or 198.51.100.53:5353", quoted(text))
    })
}

/// The control plane's address. Plain text is possible to loopback only.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub tls: bool,
    pub url: String,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let invalid = || format!("{} must be of the form https://HOST:PORT", quoted(text));
        let url = text.trim_end_matches('/').to_lowercase();
        let (scheme, authority) = url.split_once("://").ok_or_else(invalid)?;
        word(authority).map_err(|_| invalid())?;
        let host = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
            Some((host, port)) => {
                port.parse::<std::num::NonZeroU16>().map(|_| host).map_err(|_| invalid())?
            }
            None => authority,
        };
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        match scheme {
            _ if host.is_empty() => Err(invalid()),
            "https" => Ok(Self { tls: true, url }),
            "http" if host == "localhost" || address.is_ok_and(|address| address.is_loopback()) => {
                Ok(Self { tls: false, url })
            }
            "http" => Err(format!("http:// is allowed to loopback only; use https:// for {host}")),
            _ => Err(invalid()),
        }
    }
}
