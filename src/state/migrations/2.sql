-- Storage belongs to a platform and id, and a HOME on a host is a folder.

-- A conversation that has only threads keeps them through a rename too.
INSERT OR IGNORE INTO owners
SELECT name, body ->> '$.spec.platform', coalesce(body ->> '$.spec.id', name)
FROM objects
WHERE resource = 'conversations'
    AND name IN (SELECT body ->> '$.spec.conversation' FROM objects WHERE resource = 'threads');

-- The name of its folders, which a rename does not change.
ALTER TABLE owners ADD COLUMN folder TEXT NOT NULL DEFAULT '';
-- The names that its record has had, and that no other has taken since. A JSON list.
ALTER TABLE owners ADD COLUMN former_names TEXT NOT NULL DEFAULT '[]';
-- Where each of its trees is. A JSON list of {holds, place}.
ALTER TABLE owners ADD COLUMN trees TEXT NOT NULL DEFAULT '[]';

-- What an engine still has and Berth no longer needs, as JSON, until it is removed.
CREATE TABLE discarded (
    thing TEXT PRIMARY KEY,
    conversation TEXT NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TEMPORARY VIEW volume_kind AS
SELECT iif(
    EXISTS (SELECT 1 FROM facts WHERE name = 'home-engine' AND value ->> '$.name' = 'kubernetes'),
    'claim',
    'volume'
) AS kind;

UPDATE owners SET
    folder = conversation,
    trees = (
        SELECT json_group_array(json_object('holds', holds, 'place', json_object(kind, name)))
        FROM volumes, volume_kind
        WHERE volumes.conversation = owners.conversation
    );

INSERT OR IGNORE INTO discarded
SELECT json_object(kind, replaced.value), 'unknown'
FROM facts, json_each(facts.value) AS replaced, volume_kind
WHERE facts.name = 'replaced-volumes';

DELETE FROM facts WHERE name IN ('replaced-volumes', 'taken-volume-names');
DROP VIEW volume_kind;
DROP TABLE volumes;

-- What the runs that ended in one hour have used. `folder` is that of `owners`, and `hour` counts from 1970.
CREATE TABLE totals (
    hour INTEGER NOT NULL,
    folder TEXT NOT NULL,
    runs INTEGER NOT NULL,
    cpu_seconds REAL NOT NULL,
    peak_memory INTEGER NOT NULL,
    proxy_bytes INTEGER NOT NULL,
    PRIMARY KEY (hour, folder)
) STRICT, WITHOUT ROWID;

-- The stored values of Secrets, encrypted with a key that is a file in the state folder. `sender` is empty for the
-- value that everyone shares.
CREATE TABLE secret_values (
    secret TEXT NOT NULL,
    sender TEXT NOT NULL,
    set_at TEXT NOT NULL,
    sealed TEXT NOT NULL,
    PRIMARY KEY (secret, sender)
) STRICT, WITHOUT ROWID;

-- A time that is not known, or never comes, is empty.
ALTER TABLE tokens ADD COLUMN name TEXT NOT NULL DEFAULT '';
ALTER TABLE tokens ADD COLUMN created_at TEXT NOT NULL DEFAULT '';
ALTER TABLE tokens ADD COLUMN expires_at TEXT NOT NULL DEFAULT '';
UPDATE tokens SET name = 'token-' || lower(hex(randomblob(4)));
