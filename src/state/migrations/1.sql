-- The install's id and secret, and the engine that holds its volumes.
CREATE TABLE facts (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- Everything that the API lists, as JSON, by the name that it has in API paths.
CREATE TABLE objects (
    resource TEXT NOT NULL,
    name TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (resource, name)
) STRICT, WITHOUT ROWID;

-- Whose storage lies under each name. A row outlives its conversation, until a purge.
CREATE TABLE owners (
    conversation TEXT PRIMARY KEY,
    platform TEXT NOT NULL,
    id TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- The volumes that exist.
CREATE TABLE volumes (
    conversation TEXT NOT NULL,
    name TEXT PRIMARY KEY,
    -- `home`, `admin` for the HOME of admins' turns, or on a cluster `workspace`.
    holds TEXT NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX volumes_by_conversation ON volumes (conversation);

-- When each conversation's last lease ended, for as long as it has a container.
CREATE TABLE activity (
    conversation TEXT PRIMARY KEY,
    time TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- The SHA-256 of each token.
CREATE TABLE tokens (
    hash TEXT PRIMARY KEY,
    principal TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- Every change, refusal and host run of a sudo thread, as JSON. Rows are never deleted.
CREATE TABLE audit (
    id INTEGER PRIMARY KEY,
    body TEXT NOT NULL
) STRICT;
