//! What the agent remembers across restarts: JSON documents in SQLite, one table per kind.

use std::{os::unix::fs::OpenOptionsExt, path::Path, sync::Mutex};

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, OptionalExtension};
use serde::{Serialize, de::DeserializeOwned};

use crate::host::lock;

/// Entry `n` takes a database from format version `n` to `n + 1`. Released entries never change.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT;
    CREATE TABLE environments (id TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT;
    CREATE TABLE image_references (id TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT;
"];

/// A type that is stored. Its JSON is part of the format: add fields with defaults, and
/// change or remove one only with a migration.
pub trait Document: Serialize + DeserializeOwned {
    const TABLE: &'static str;

    fn id(&self) -> &str;
}

pub struct Store(Mutex<Connection>);

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            // It holds workloads' environment variables. SQLite gives its side files the same mode.
            std::fs::File::options().append(true).create(true).mode(0o600).open(path)?;
            let mut connection = Connection::open(path)?;
            let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            ensure!(
                version as usize <= MIGRATIONS.len(),
                "it has format version {version}, and this holdfast reads up to {}; upgrade holdfast",
                MIGRATIONS.len()
            );
            // A commit survives a crash of the agent. A power cut may take the last ones, along
            // with the sandboxes that they describe.
            connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")?;
            for (reached, migration) in (1_u32..).zip(MIGRATIONS).skip(version as usize) {
                let transaction = connection.transaction()?;
                transaction.execute_batch(migration)?;
                transaction.pragma_update(None, "user_version", reached)?;
                transaction.commit()?;
            }
            Ok(Self(Mutex::new(connection)))
        };
        open().with_context(|| format!("cannot open the database {}", path.display()))
    }

    pub fn put<D: Document>(&self, document: &D) -> Result<()> {
        let sql = format!("INSERT OR REPLACE INTO {} (id, document) VALUES (?1, ?2)", D::TABLE);
        let written = lock(&self.0).execute(&sql, (document.id(), serde_json::to_string(document)?));
        written.map(drop).with_context(|| format!("cannot write to the database's {}", D::TABLE))
    }

    pub fn get<D: Document>(&self, id: &str) -> Result<Option<D>> {
        let sql = format!("SELECT document FROM {} WHERE id = ?1", D::TABLE);
        let text: Option<String> = lock(&self.0).query_row(&sql, [id], |row| row.get(0)).optional()?;
        text.map(|text| decode(&text)).transpose()
    }

    pub fn all<D: Document>(&self) -> Result<Vec<D>> {
        let connection = lock(&self.0);
        let mut statement = connection.prepare(&format!("SELECT document FROM {}", D::TABLE))?;
        statement.query_map([], |row| row.get::<_, String>(0))?.map(|text| decode(&text?)).collect()
    }

    pub fn delete<D: Document>(&self, id: &str) -> Result<()> {
        let deleted = lock(&self.0).execute(&format!("DELETE FROM {} WHERE id = ?1", D::TABLE), [id]);
        deleted.map(drop).with_context(|| format!("cannot delete from the database's {}", D::TABLE))
    }
}

fn decode<D: Document>(text: &str) -> Result<D> {
    serde_json::from_str(text).with_context(|| format!("a record in the database's {} is damaged", D::TABLE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(format!("{:#}", Store::open(&path).err().unwrap()).contains("format version 99"));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
