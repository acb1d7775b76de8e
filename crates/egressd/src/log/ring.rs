//! A file of bounded size that keeps its first entries and its latest.
//!
//! Each entry is a line of JSON, padded to the size of a slot, with its number as `n`. The first
//! slots are written once and the others in a ring, so a number says where its entry is, and a
//! higher number in that place says that the entry has been overwritten.

use std::{fs::File, io, os::unix::fs::FileExt};

use serde::{Deserialize, Serialize};

use super::Entry;

pub const SLOT_BYTES: usize = 768;
const FIRST: u64 = 256;
const LATEST: u64 = 768;
pub const MAX_FILE_BYTES: u64 = (FIRST + LATEST) * SLOT_BYTES as u64;

#[derive(Serialize, Deserialize)]
struct Slot {
    n: u64,
    #[serde(flatten)]
    entry: Entry,
}

fn offset(n: u64) -> u64 {
    SLOT_BYTES as u64 * if n < FIRST { n } else { FIRST + (n - FIRST) % LATEST }
}

pub fn write(file: &File, n: u64, entry: Entry) -> io::Result<()> {
    let mut line = serde_json::to_vec(&Slot { n, entry })?;
    if line.len() >= SLOT_BYTES {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    line.resize(SLOT_BYTES - 1, b' ');
    line.push(b'\n');
    file.write_all_at(&line, offset(n))
}

/// The entries from number `next` on, which is moved past them.
pub fn read(file: &File, next: &mut u64) -> Vec<Entry> {
    let (mut entries, mut omitted, mut line) = (Vec::new(), 0_u64, [0; SLOT_BYTES]);
    // Enough to get round once, whatever the file holds and however fast it is written.
    for _ in 0..FIRST + 2 * LATEST {
        let slot = file
            .read_exact_at(&mut line, offset(*next))
            .ok()
            .and_then(|()| serde_json::from_slice::<Slot>(&line).ok());
        let Some(Slot { n, entry }) = slot.filter(|slot| (*next..u64::MAX).contains(&slot.n)) else { break };
        if n == *next {
            entries
                .push(Entry { omitted: entry.omitted.saturating_add(std::mem::take(&mut omitted)), ..entry });
            *next += 1;
        } else {
            let oldest = (n + 1).saturating_sub(LATEST).max(*next + 1);
            (omitted, *next) = (omitted + (oldest - *next), oldest);
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Attempt;
    use model::policy::Denial;

    #[test]
    fn a_follower_misses_nothing_and_a_latecomer_gets_both_ends_and_a_count() {
        let (file, mut followed) = (tempfile::tempfile().unwrap(), 0);
        for n in 0..5000 {
            let entry = Entry { unix_micros: n, ..Entry::default() };
            write(&file, n, entry.clone()).unwrap();
            assert_eq!(read(&file, &mut followed), [entry]);
        }
        assert_eq!(file.metadata().unwrap().len(), MAX_FILE_BYTES);
        let late = read(&file, &mut 0);
        assert!(late.iter().map(|entry| entry.unix_micros).eq((0..FIRST).chain(5000 - LATEST..5000)));
        assert_eq!(late.iter().map(|entry| entry.omitted).sum::<u64>(), 5000 - FIRST - LATEST);
    }

    #[test]
    fn the_largest_entry_fits() {
        let (name, address) = (Some("\\000".repeat(253)), Some([0xffff; 8].into()));
        let attempt =
            Attempt { protocol: "ip-255".into(), name, address, port: Some(u16::MAX), request: None };
        let denial = Denial::NameDenied(vec!["a".repeat(60); 4].join(".").parse().unwrap());
        let code = Some(Denial::TooManyConnections.code().into());
        let entry =
            Entry { count: u32::MAX, omitted: u64::MAX, code, ..Entry::new(u64::MAX, attempt, &Err(denial)) };
        write(&tempfile::tempfile().unwrap(), u64::MAX, entry.clone()).unwrap();
        let request =
            Attempt { name: Some("a".repeat(253)), request: Some("a".repeat(999)), ..entry.attempt };
        let Entry { attempt, why, .. } =
            Entry::new(0, request, &Err(Denial::RequestNotAllowed("a".repeat(999))));
        write(&tempfile::tempfile().unwrap(), u64::MAX, Entry { attempt, why, ..entry }).unwrap();
    }
}
