//! The database's format, and opening a file in it.

use std::{os::unix::fs::OpenOptionsExt, path::Path};

use anyhow::Result;
use rusqlite::{Connection, ErrorCode};

/// Entry `n` takes a database from format version `n` to `n + 1`. Released entries never change.
const MIGRATIONS: [&str; 2] = [
    "
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT;
    CREATE TABLE environments (id TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT;
    CREATE TABLE image_references (id TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT;
",
    // No row changes. From here on an image may have layers, which the first release would run a sandbox without.
    "",
];
/// A database stays at this version until the first snapshot, so that a node which has none can be rolled back.
const WITHOUT_SNAPSHOTS: usize = 1;
pub const TABLES: [&str; 3] = ["sandboxes", "environments", "image_references"];

#[derive(Debug, thiserror::Error)]
#[error("it has format version {0}, and this holdfast reads up to {max}; upgrade holdfast", max = MIGRATIONS.len())]
pub struct TooNew(u32);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Damaged(String);

pub fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    error.is::<Damaged>() || matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

/// Creates the file or opens it in any format up to the current, and checks it.
pub fn open(path: &Path) -> Result<Connection> {
    // It holds workloads' environment variables. SQLite gives its side files the same mode.
    std::fs::File::options().append(true).create(true).mode(0o600).open(path)?;
    let connection = Connection::open(path)?;
    let version = version(&connection)?;
    anyhow::ensure!(version as usize <= MIGRATIONS.len(), TooNew(version));
    // A commit survives a crash of the agent. A power cut may take the last ones, along with the
    // sandboxes that they describe.
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 256;
         PRAGMA journal_size_limit = 2097152; PRAGMA cache_size = -512;",
    )?;
    migrate(&connection, &MIGRATIONS[..WITHOUT_SNAPSHOTS])?;
    verify(&connection).map(|()| connection)
}

pub fn migrate_fully(connection: &Connection) -> rusqlite::Result<()> {
    migrate(connection, &MIGRATIONS)
}

pub fn version(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

fn migrate(connection: &Connection, migrations: &[&str]) -> rusqlite::Result<()> {
    for (reached, migration) in (1_u32..).zip(migrations).skip(version(connection)? as usize) {
        let transaction = connection.unchecked_transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", reached)?;
        transaction.commit()?;
    }
    Ok(())
}

/// Reads every page from the disk. SQLite checks its own structure, and not what a row holds.
pub fn verify(connection: &Connection) -> Result<()> {
    connection.execute_batch("PRAGMA shrink_memory")?;
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    anyhow::ensure!(verdict == "ok", Damaged(verdict));
    for table in TABLES {
        let is_there = connection.table_exists(None, table)?;
        anyhow::ensure!(is_there, Damaged(format!("it has no table {table}")));
        let sql = format!("SELECT count(*) FROM {table} WHERE NOT json_valid(document)");
        let garbled: u32 = connection.query_row(&sql, [], |row| row.get(0))?;
        anyhow::ensure!(garbled == 0, Damaged(format!("{garbled} rows of its {table} are garbled")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_migration_runs_once_and_one_that_fails_changes_nothing() {
        let connection = Connection::open_in_memory().unwrap();
        let first = "CREATE TABLE t (n); INSERT INTO t VALUES (1);";
        let state = |connection: &Connection| -> (u32, u32) {
            let sql = "SELECT n, user_version FROM t, pragma_user_version";
            connection.query_row(sql, [], |row| row.try_into()).unwrap()
        };
        migrate(&connection, &[first]).unwrap();
        assert!(migrate(&connection, &[first, "UPDATE t SET n = 7; NONSENSE;"]).is_err());
        assert_eq!(state(&connection), (1, 1));
        for _ in 0..2 {
            migrate(&connection, &[first, "UPDATE t SET n = n + 1;"]).unwrap();
        }
        assert_eq!(state(&connection), (2, 2));
    }
}
