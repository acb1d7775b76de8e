//! The helper's own places in a sandbox.

/// The helper's own directory, from the top of the root.
pub const DIR: &str = ".holdfast";
/// Where the helper is in every sandbox.
pub const PATH: &str = "/.holdfast/init";
/// Keeps /tmp from being empty at boot, when gVisor would cover it with an unlimited tmpfs.
pub const TMP_PLACEHOLDER: &str = "/tmp/.holdfast";
/// A tmpfs, so that no secret is written to the sandbox's disk.
pub const SECRETS: &str = "/.holdfast/secrets";
/// gVisor's own filesystems, and the helper's directory. None of it is the sandbox's files.
pub const RESERVED: [&str; 4] = ["/proc", "/sys", "/dev", "/.holdfast"];
