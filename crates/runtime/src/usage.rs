//! Measuring what a sandbox uses. All of this blocks.

use std::path::PathBuf;

use base::files;
use host::{cgroup::Group, disk, mount, process};
use model::sandbox::{
    Record, Usage,
    usage::{Shortage, Storage},
};

use crate::{Machine, machine::group_of, root::Root};

/// A write can fail with nearly this much free, since the kernel takes up to 2 MiB of a file at a time.
const FULL_BYTES: u64 = 2 << 20;
/// A change to a file of the image takes a few inodes at once.
const FULL_FILES: u64 = 3;

impl Machine {
    /// Of a sandbox that runs. With no cgroup to ask, it sums over the processes.
    pub fn usage(&self, record: &Record) -> Usage {
        let usage = self.lasting_usage(record);
        let memory_bytes = group_of(record).as_ref().and_then(Group::memory_in_use);
        let shim = memory_bytes.is_none().then(|| self.shim(&record.id).pid()).flatten();
        Usage {
            cpu_micros: usage.cpu_micros.or_else(|| process::cpu_micros_below(shim?)),
            memory_bytes: memory_bytes.or_else(|| shim.map(process::memory_below)),
            ..usage
        }
    }

    /// What can still be read once its processes are gone, until it is released. Only a cgroup keeps the CPU time:
    /// when gVisor's pid namespace ends, the kernel reaps the workload's processes and credits no parent with theirs.
    pub(crate) fn lasting_usage(&self, record: &Record) -> Usage {
        let group = group_of(record);
        Usage {
            cpu_micros: group.as_ref().and_then(Group::cpu_micros),
            memory_bytes: None,
            peak_memory_bytes: group.as_ref().and_then(Group::peak_memory),
            storage: self.storage(record).map(|now| self.with_earlier_shortage(record, now)),
            traffic: record
                .port
                .as_ref()
                .and_then(|_| self.network.traffic_at(&self.shim(&record.id).netns())),
        }
    }

    /// As it is now. A shortage is noted, since a program that fails often removes its files before it exits.
    pub fn storage(&self, record: &Record) -> Option<Storage> {
        let root = Root::within(&self.shim(&record.id).0);
        record.spec.storage_limit.filter(|_| mount::is_mounted(&root.writable))?;
        let found = disk::usage(&root.writable).ok()?;
        let ran_out_of = (found.free_bytes < FULL_BYTES.min(found.total_bytes / 4))
            .then_some(Shortage::Bytes)
            .or((found.free_inodes < FULL_FILES).then_some(Shortage::Files));
        ran_out_of.map(|shortage| files::write(&self.marker(record, shortage), ""));
        let (bytes, max_files) = (found.used_bytes, found.total_inodes);
        Some(Storage { bytes, files: max_files.saturating_sub(found.free_inodes), max_files, ran_out_of })
    }

    fn with_earlier_shortage(&self, record: &Record, now: Storage) -> Storage {
        let mut earlier = [Shortage::Bytes, Shortage::Files].into_iter();
        Storage {
            ran_out_of: now.ran_out_of.or_else(|| earlier.find(|one| self.marker(record, *one).exists())),
            ..now
        }
    }

    fn marker(&self, record: &Record, shortage: Shortage) -> PathBuf {
        self.layout.sandbox(&record.id).join(format!("out-of-{}", <&str>::from(shortage)))
    }
}
