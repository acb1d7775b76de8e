//! The ways to name an image.

use std::path::{Path, PathBuf};

use base::text::quoted;

/// Of the form `snapshot:NAME`.
pub const SNAPSHOT_PREFIX: &str = "snapshot:";
const LOCAL_FORMS: [&str; 4] = ["oci", "oci-archive", "docker-archive", "rootfs"];

#[derive(Debug, Clone)]
pub enum Reference {
    Registry(oci_spec::distribution::Reference),
    Layout(PathBuf, Option<String>),
    OciArchive(PathBuf, Option<String>),
    DockerArchive(PathBuf, Option<String>),
    Rootfs(PathBuf),
    /// By its name or its id.
    Snapshot(String),
}

fn local_form(text: &str) -> Option<(&str, &str)> {
    text.split_once(':').filter(|(form, _)| LOCAL_FORMS.contains(form))
}

impl Reference {
    /// `exists` settles where a path ends and a tag begins, since both may hold colons.
    pub fn parse(text: &str, exists: impl Fn(&Path) -> bool) -> Result<Self, String> {
        let text = text.trim();
        if let Some(name) = text.strip_prefix(SNAPSHOT_PREFIX) {
            return Ok(Self::Snapshot(name.into()));
        }
        let Some((form, rest)) = local_form(text) else { return registry(text).map(Self::Registry) };
        if !rest.starts_with('/') {
            return Err(format!("{form}: must be followed by a path, which the agent needs to be absolute"));
        }
        let with_tag = rest.match_indices(':').map(|(at, _)| (&rest[..at], Some(rest[at + 1..].to_owned())));
        let mut readings = [(rest, None)].into_iter().chain(with_tag.filter(|_| form != "rootfs"));
        let (path, tag) = readings
            .find(|(path, _)| exists(Path::new(path)))
            .ok_or_else(|| "there is no such file or directory on the agent's machine".to_owned())?;
        Ok(match form {
            "oci" => Self::Layout(path.into(), tag),
            "oci-archive" => Self::OciArchive(path.into(), tag),
            "docker-archive" => Self::DockerArchive(path.into(), tag),
            _ => Self::Rootfs(path.into()),
        })
    }

    pub fn names_a_path(text: &str) -> bool {
        local_form(text.trim()).is_some()
    }

    /// The one spelling that `text` is remembered under.
    pub fn canonical(text: &str) -> String {
        let text = text.trim();
        registry(text)
            .ok()
            .filter(|_| local_form(text).is_none())
            .map_or_else(|| text.into(), |name| name.whole())
    }

    /// Makes a relative path mean to the agent what it means to a client in `cwd`.
    pub fn anchor(text: &str, cwd: &Path) -> String {
        match local_form(text.trim()).filter(|(_, rest)| !rest.is_empty()) {
            Some((form, rest)) => {
                format!("{form}:{}", cwd.join(rest.strip_prefix("./").unwrap_or(rest)).display())
            }
            None => text.trim().to_owned(),
        }
    }
}

fn registry(text: &str) -> Result<oci_spec::distribution::Reference, String> {
    let forms = "write NAME[:TAG|@DIGEST], snapshot:NAME, oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE or rootfs:DIR";
    if text.starts_with(['/', '.']) {
        return Err(format!("{} looks like a path; {forms}", quoted(text)));
    }
    super::remote::parse(text).map_err(|cause| format!("{cause}; {forms}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Reference, String> {
        Reference::parse(text, |path| path == "/a:b")
    }

    #[test]
    fn paths_and_tags_may_both_hold_colons() {
        assert!(matches!(parse("oci:/a:b"), Ok(Reference::Layout(_, None))));
        assert!(
            matches!(parse("docker-archive:/a:b:app:1"), Ok(Reference::DockerArchive(_, Some(tag))) if tag == "app:1")
        );
        assert!(parse("rootfs:/a:b:c").unwrap_err().contains("no such file"));
    }

    #[test]
    fn registry_references() {
        assert!(
            matches!(parse("example.com:5000/app:1"), Ok(Reference::Registry(name)) if name.tag() == Some("1"))
        );
        assert!(parse("example.com/app@sha256:12").unwrap_err().contains("64"));
        assert!(parse("./image.tar").unwrap_err().contains("oci-archive:FILE"));
    }

    #[test]
    fn only_local_paths_are_anchored() {
        let anchor = |text| Reference::anchor(text, Path::new("/home"));
        assert_eq!(["oci:./x:1", "rootfs:/r", "app:1"].map(anchor), ["oci:/home/x:1", "rootfs:/r", "app:1"]);
    }
}
