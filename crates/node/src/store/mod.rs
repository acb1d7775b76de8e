//! What the agent remembers across restarts: JSON documents in SQLite, one table per kind.
//!
//! A database that cannot be used does not stop the agent, which has sandboxes to watch. It is a
//! [`Store::fault`] until [`Store::tend`] has mended it.

mod documents;
mod salvage;
mod schema;

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result, bail};
use base::{Fault, files, lock, text::one_line};
use rusqlite::{Connection, OptionalExtension};
use serde::{Serialize, de::DeserializeOwned};

const MEND: &str =
    "free space on the disk of state_dir, or make it writable; the agent then goes on by itself";

/// A type that is stored. Its JSON is part of the format: add fields with defaults, and
/// change or remove one only with a migration.
pub trait Document: Serialize + DeserializeOwned {
    const TABLE: &'static str;

    fn id(&self) -> &str;
}

struct Open {
    connection: Connection,
    /// Of the file, when it was last verified.
    stamp: Option<[u64; 5]>,
}

pub struct Store {
    path: PathBuf,
    /// The device and inode of the directory that the file is in.
    home: Option<(u64, u64)>,
    open: Mutex<Option<Open>>,
    /// Has a lock of its own, so that asking never waits for the disk.
    fault: Mutex<Option<Fault>>,
}

fn home(path: &Path) -> Option<(u64, u64)> {
    path.parent()?.metadata().ok().map(|found| (found.dev(), found.ino()))
}

impl Store {
    /// Fails only for a format that is newer than this program.
    pub fn open(path: &Path) -> Result<Self> {
        let store =
            Self { path: path.into(), home: home(path), open: Mutex::default(), fault: Mutex::default() };
        match store.tend() {
            Err(error) if error.is::<schema::TooNew>() => Err(error),
            _ => Ok(store),
        }
    }

    pub fn fault(&self) -> Option<Fault> {
        lock(&self.fault).clone()
    }

    /// The damaged database that was replaced, for as long as it is kept.
    pub fn set_aside(&self) -> Option<PathBuf> {
        Some(salvage::aside(&self.path)).filter(|path| path.exists())
    }

    /// Verifies the file if it has changed, and mends what is wrong. Returns whether writes may have
    /// been lost since the last call, in which case the caller makes them again.
    pub fn tend(&self) -> Result<bool> {
        let mut open = lock(&self.open);
        let tended =
            self.mend(&mut open).with_context(|| format!("cannot use the database {}", self.path.display()));
        *lock(&self.fault) = tended.as_ref().err().map(|error| Fault::from_error(error, MEND));
        tended
    }

    fn mend(&self, open: &mut Option<Open>) -> Result<bool> {
        if home(&self.path) != self.home {
            bail!(Fault::new(
                "its directory has been unmounted or mounted over",
                "put state_dir back, or restart the agent to use what is there now"
            ));
        }
        let (now, had_failed) = (files::stamp_at(&self.path), self.fault().is_some());
        let is_same_file =
            |then: Option<[u64; 5]>| then.zip(now).is_some_and(|(then, now)| then[..2] == now[..2]);
        let (checked, is_new) = match open.take() {
            Some(known) if known.stamp == now && !had_failed => {
                *open = Some(known);
                return Ok(false);
            }
            Some(Open { connection, stamp }) if is_same_file(stamp) => match schema::verify(&connection) {
                Ok(()) => (Ok(connection), false),
                Err(error) => (Err((error, Some(connection))), true),
            },
            Some(Open { connection, .. }) => {
                tracing::error!("the database was deleted or replaced; writing it anew");
                (Ok(salvage::rebuild(&self.path, Some(connection))?), true)
            }
            None => (schema::open(&self.path).map_err(|error| (error, None)), true),
        };
        let connection = match checked {
            Ok(connection) => connection,
            Err((error, connection)) if schema::is_damage(&error) => {
                tracing::error!(
                    "the database is damaged, and is being replaced: {}",
                    one_line(&error.to_string())
                );
                salvage::rebuild(&self.path, connection)?
            }
            Err((error, _)) => return Err(error),
        };
        if had_failed {
            // Only a write shows that writing works. This one changes nothing.
            connection.pragma_update(None, "user_version", schema::version(&connection)?)?;
        }
        *open = Some(Open { connection, stamp: files::stamp_at(&self.path) });
        Ok(is_new || had_failed)
    }

    fn with<T>(&self, doing: &str, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        let open = lock(&self.open);
        let Some(Open { connection, .. }) = &*open else {
            bail!(self.fault().unwrap_or_else(|| Fault::new("the database is not open", MEND)));
        };
        work(connection).map_err(|error| {
            let fault =
                Fault::new(format!("cannot {doing} the database {}: {error}", self.path.display()), MEND);
            lock(&self.fault).insert(fault).clone().into()
        })
    }

    /// Brings the database to the format in which documents may name snapshots.
    pub fn allow_snapshots(&self) -> Result<()> {
        self.with("migrate", schema::migrate_fully)
    }

    pub fn put<D: Document>(&self, document: &D) -> Result<()> {
        let sql = format!("INSERT OR REPLACE INTO {} (id, document) VALUES (?1, ?2)", D::TABLE);
        let row = (document.id(), serde_json::to_string(document)?);
        self.with("write to", |connection| connection.execute(&sql, row)).map(drop)
    }

    pub fn get<D: Document>(&self, id: &str) -> Result<Option<D>> {
        let sql = format!("SELECT document FROM {} WHERE id = ?1", D::TABLE);
        let text: Option<String> =
            self.with("read", |connection| connection.query_row(&sql, [id], |row| row.get(0)).optional())?;
        Ok(text.and_then(|text| decode(id, &text)))
    }

    /// In the order in which they were last written.
    pub fn all<D: Document>(&self) -> Result<Vec<D>> {
        let sql = format!("SELECT id, document FROM {} ORDER BY rowid", D::TABLE);
        self.with("read", |connection| {
            let mut statement = connection.prepare(&sql)?;
            let rows = statement.query_map([], |row| <(String, String)>::try_from(row))?;
            rows.filter_map(|row| row.map(|(id, text)| decode(&id, &text)).transpose()).collect()
        })
    }

    pub fn count<D: Document>(&self) -> Result<u32> {
        let sql = format!("SELECT count(*) FROM {}", D::TABLE);
        self.with("read", |connection| connection.query_row(&sql, [], |row| row.get(0)))
    }

    pub fn delete<D: Document>(&self, id: &str) -> Result<()> {
        let sql = format!("DELETE FROM {} WHERE id = ?1", D::TABLE);
        self.with("write to", |connection| connection.execute(&sql, [id])).map(drop)
    }
}

/// One row that makes no sense must not hide the others. The parser's own words could quote a secret.
fn decode<D: Document>(id: &str, text: &str) -> Option<D> {
    let complain =
        |_: &_| tracing::error!("the row {} of the database's {} makes no sense", one_line(id), D::TABLE);
    serde_json::from_str(text).inspect_err(complain).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[derive(Serialize, serde::Deserialize)]
    struct Row(String, String);

    impl Document for Row {
        const TABLE: &'static str = "environments";

        fn id(&self) -> &str {
            &self.0
        }
    }

    fn filled(path: &Path) -> Store {
        let store = Store::open(path).unwrap();
        (0..100).for_each(|n| store.put(&Row(n.to_string(), "x".repeat(1000))).unwrap());
        store
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(format!("{:#}", Store::open(&path).err().unwrap()).contains("format version 99"));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }

    #[test]
    fn one_ruined_page_costs_only_its_own_rows() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        drop(filled(&path));
        std::fs::File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .write_all_at(&[0xff; 4096], 20 * 4096)
            .unwrap();
        let damaged = std::fs::read(&path).unwrap();
        let store = Store::open(&path).unwrap();
        assert!((96..100).contains(&store.all::<Row>().unwrap().len()) && store.fault().is_none());
        assert_eq!(std::fs::read(store.set_aside().unwrap()).unwrap(), damaged);
    }

    #[test]
    fn a_file_that_is_deleted_while_open_is_written_anew() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        let store = filled(&path);
        assert!(!store.tend().unwrap());
        std::fs::remove_file(&path).unwrap();
        assert!(store.tend().unwrap());
        drop(store);
        assert_eq!(Store::open(&path).unwrap().all::<Row>().unwrap().len(), 100);
    }
}
