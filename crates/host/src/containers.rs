//! What other programs' containers have mounted.

use std::{collections::HashSet, fs, io::ErrorKind};

use anyhow::{Context, Result};
use rustix::io::Errno;

/// Whether any process has a mount whose source is a directory with this name, which needs no escaping.
pub fn any_mounts(name: &str) -> Result<bool> {
    let (mut seen, wanted) = (HashSet::new(), format!("/{name}"));
    for entry in fs::read_dir("/proc").context("cannot list the processes")? {
        let process = entry?.path();
        if !fs::read_link(process.join("ns/mnt")).is_ok_and(|namespace| seen.insert(namespace)) {
            continue;
        }
        let table = match fs::read(process.join("mountinfo")) {
            Ok(table) => table,
            // It has ended meanwhile, and another process of its namespace may follow.
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    || matches!(Errno::from_io_error(&error), Some(Errno::INVAL | Errno::SRCH)) =>
            {
                seen.clear();
                continue;
            }
            Err(error) => return Err(error).context("cannot read a process's mounts"),
        };
        let table = String::from_utf8_lossy(&table);
        if table.lines().filter_map(|line| line.split(' ').nth(3)).any(|source| source.ends_with(&wanted)) {
            return Ok(true);
        }
    }
    Ok(false)
}
