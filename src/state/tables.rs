//! Reads and writes the rows that several parts of the state share.

use anyhow::{Context, Result};
use berth_specs::Name;
use rusqlite::Connection;

use super::Resource;

/// Every row of a query, each column as text.
pub fn rows<const N: usize>(connection: &Connection, query: &str) -> Result<Vec<[String; N]>> {
    let mut statement = connection.prepare(query)?;
    let rows = statement.query_map([], |row| {
        (0..N)
            .map(|column| row.get(column))
            .collect::<Result<Vec<String>, _>>()
    })?;
    rows.map(|row| row?.try_into().ok().context("a row has too few columns"))
        .collect()
}

/// The stored JSON of every object of one resource.
pub fn bodies(connection: &Connection, resource: Resource) -> Result<impl Iterator<Item = String>> {
    let query = format!(
        "SELECT body FROM objects WHERE resource = '{}'",
        resource.plural()
    );
    Ok(rows(connection, &query)?.into_iter().map(|[body]| body))
}

/// Stores an object's JSON, or with `None` deletes it.
pub fn save(
    connection: &Connection,
    resource: Resource,
    name: &Name,
    body: Option<String>,
) -> rusqlite::Result<()> {
    let (resource, name) = (resource.plural(), name.to_string());
    match body {
        Some(body) => connection
            .prepare_cached("REPLACE INTO objects VALUES (?1, ?2, ?3)")?
            .execute([resource, name, body]),
        None => connection
            .prepare_cached("DELETE FROM objects WHERE resource = ?1 AND name = ?2")?
            .execute([resource, name]),
    }
    .map(drop)
}
