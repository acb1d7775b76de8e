//! Copying a run's declared outputs out of its root, once its processes are gone. All of this blocks.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use base::{files, quantity::format_bytes, text::printable};
use host::jail::Jail;
use image::{
    HasRoom,
    digesting::Digesting,
    tree::{self, Entry, Packer},
};
use model::sandbox::{
    Record,
    outputs::{Declared, Format, MAX_FILE_BYTES, MAX_TOTAL_BYTES, Sealed},
};

use crate::{Machine, root::Root};

/// The run is at fault, and not the node.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Rejected(String);

/// Fails before it would hold more than it may.
struct Bounded<'a> {
    file: BufWriter<File>,
    left: u64,
    /// How much more the disk had room for at the last look.
    cleared: u64,
    has_room: HasRoom<'a>,
}

impl Write for Bounded<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const STRIDE_BYTES: u64 = 8 << 20;
        let length = bytes.len() as u64;
        self.left = self.left.checked_sub(length).ok_or(io::ErrorKind::FileTooLarge)?;
        if self.cleared < length {
            self.cleared = length + STRIDE_BYTES;
            (self.has_room)(self.cleared).then_some(()).ok_or(io::ErrorKind::StorageFull)?;
        }
        self.cleared -= length;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Machine {
    pub(crate) fn outputs_dir(&self, id: &str) -> PathBuf {
        self.layout.sandbox(id).join("sealed")
    }

    /// `number` is its place among those that were declared.
    pub fn output_file(&self, id: &str, number: usize) -> PathBuf {
        self.outputs_dir(id).join(number.to_string())
    }

    /// None if its root is gone, or was never made.
    pub fn seal_outputs(&self, record: &Record, has_room: HasRoom<'_>) -> Vec<Sealed> {
        let Ok(root) = Root::within(&self.shim(&record.id).0).open() else { return Vec::new() };
        let mut left = MAX_TOTAL_BYTES;
        let seal = |(number, declared): (usize, &Declared)| {
            let file = self.output_file(&record.id, number);
            let most = if declared.format == Format::File { left.min(MAX_FILE_BYTES) } else { left };
            let copied = files::make_dir(&self.outputs_dir(&record.id)).and_then(|()| {
                let to =
                    Bounded { file: BufWriter::new(File::create(&file)?), left: most, cleared: 0, has_room };
                copy(&root, declared, Digesting::new(to))
            });
            let sealed = copied.unwrap_or_else(|error| explain(&error, most));
            match &sealed {
                Sealed::Available { bytes, .. } => left -= bytes,
                _ => drop(files::remove(&file)),
            }
            sealed
        };
        record.spec.request.outputs.iter().enumerate().map(seal).collect()
    }
}

fn explain(error: &anyhow::Error, most: u64) -> Sealed {
    let cause = printable(&format!("{error:#}"));
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::FileTooLarge) => {
            Sealed::Rejected(format!("it is over the {} that it may have", format_bytes(most)))
        }
        Some(io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Sealed::Missing,
        _ if error.is::<Rejected>() => Sealed::Rejected(cause),
        _ => Sealed::Failed(cause),
    }
}

fn copy(root: &Jail, declared: &Declared, mut to: Digesting<Bounded<'_>>) -> Result<Sealed> {
    let path = Path::new(declared.path.trim_start_matches('/'));
    let (dir, name) = (&root.dir(path.parent().unwrap_or(path))?, path.file_name().unwrap_or_default());
    let Some(found) = &dir.find(name)? else { return Ok(Sealed::Missing) };
    let is_link = || Rejected("it is a symbolic link".into());
    ensure!(!found.is_symlink(), is_link());
    match (declared.format, dir.child(name)?) {
        (Format::File, _) => {
            ensure!(found.is_file(), Rejected("it is not a regular file".into()));
            io::copy(&mut dir.read(name)?, &mut to)?;
        }
        (Format::Tar, None) => return Ok(Sealed::Rejected("it is not a directory".into())),
        (Format::Tar, Some(top)) => {
            let mut packer = Packer::new(&mut to, false);
            packer.add(&Entry { dir, name, path: ".".as_ref(), found })?;
            tree::walk(&top, "".as_ref(), &mut |entry| {
                ensure!(!entry.found.is_symlink(), is_link());
                packer.add(entry).map(|()| true)
            })?;
            packer.finish()?;
        }
    }
    let (mut written, sha256, bytes) = to.finish();
    written.flush().and_then(|()| written.file.get_ref().sync_all())?;
    Ok(Sealed::Available { bytes, sha256 })
}
