//! Writing one sandbox's log in batches, so that no request waits for the disk.

use std::{
    fs::File,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use base::{blocking, lock};

use super::{Entry, ring};

/// Repeats within this time become one entry with a count.
const BATCH_TIME: Duration = Duration::from_millis(100);
/// For each verdict. Further entries are only counted.
const MAX_BATCH: usize = 128;

/// In all logs since this process started: how many were denied, and how many allowed.
static VERDICTS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub fn verdicts() -> [u64; 2] {
    VERDICTS.each_ref().map(|count| count.load(Ordering::Relaxed))
}

#[derive(Default)]
struct Pending {
    batches: [Vec<Entry>; 2],
    is_scheduled: bool,
}

struct Writer {
    file: File,
    /// Found at the first write, since an earlier egressd may have used the file.
    next: Option<u64>,
    omitted: u64,
}

pub struct Journal {
    pending: Mutex<Pending>,
    writers: Mutex<[Writer; 2]>,
}

impl Journal {
    pub fn new(files: [File; 2]) -> Self {
        Self {
            pending: Mutex::default(),
            writers: Mutex::new(files.map(|file| Writer { file, next: None, omitted: 0 })),
        }
    }

    pub fn note(self: &Arc<Self>, entry: &Entry, unix_micros: u64) {
        VERDICTS[usize::from(entry.allowed)].fetch_add(1, Ordering::Relaxed);
        let mut pending = lock(&self.pending);
        let batch = &mut pending.batches[usize::from(entry.allowed)];
        if let Some(same) =
            batch.iter_mut().find(|same| (&same.attempt, &same.why) == (&entry.attempt, &entry.why))
        {
            same.count = same.count.saturating_add(1);
        } else if let Some(last) = batch.get_mut(MAX_BATCH - 1) {
            last.omitted += 1;
        } else {
            batch.push(Entry { unix_micros, ..entry.clone() });
        }
        if !std::mem::replace(&mut pending.is_scheduled, true) {
            tokio::spawn(self.clone().write_batches());
        }
    }

    async fn write_batches(self: Arc<Self>) {
        loop {
            tokio::time::sleep(BATCH_TIME).await;
            let journal = self.clone();
            blocking(move || journal.flush()).await;
            let mut pending = lock(&self.pending);
            if pending.batches.iter().all(Vec::is_empty) {
                pending.is_scheduled = false;
                return;
            }
        }
    }

    /// Blocks. What a full disk loses is counted in the next entry that is written.
    pub fn flush(&self) {
        let mut writers = lock(&self.writers);
        let batches = std::mem::take(&mut lock(&self.pending).batches);
        for (Writer { file, next, omitted }, batch) in writers.iter_mut().zip(batches) {
            for entry in batch {
                let next = next.get_or_insert_with(|| {
                    let mut end = 0;
                    ring::read(file, &mut end);
                    end
                });
                *omitted += entry.omitted;
                match ring::write(file, *next, Entry { omitted: *omitted, ..entry }) {
                    Ok(()) => (*next, *omitted) = (*next + 1, 0),
                    Err(_) => *omitted += 1,
                }
            }
        }
    }
}
