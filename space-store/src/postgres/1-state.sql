-- What one runtime needs. A released migration never changes: a later one alters what it made.

-- In a cluster a removed document stays, with no body, and `version` orders all changes.
CREATE TABLE space.documents (
    kind text COLLATE "C",
    id text COLLATE "C",
    generation bigint NOT NULL,
    body text,
    version bigint,
    PRIMARY KEY (kind, id)
);
CREATE INDEX ON space.documents (version);

-- Only the latest version of a note has `words`.
CREATE TABLE space.notes (
    id bigint GENERATED ALWAYS AS IDENTITY,
    namespace text COLLATE "C",
    notebook text COLLATE "C",
    key text COLLATE "C",
    version bigint,
    author text,
    nanoseconds bigint NOT NULL,
    size bigint NOT NULL,
    tags text[] NOT NULL,
    content bytea NOT NULL,
    words tsvector,
    PRIMARY KEY (namespace, notebook, key, version)
);
CREATE INDEX ON space.notes USING gin (words);

-- Gives the new version, or fails with a state that names the kind of error.
CREATE FUNCTION space.write_note(
    n space.notes, expected bigint, most_versions bigint, most_bytes bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    latest bigint;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended(n.namespace || '/' || n.notebook, 1));
    SELECT coalesce(max(version), 0) INTO latest FROM space.notes
        WHERE (namespace, notebook, key) = (n.namespace, n.notebook, n.key);
    IF expected <> latest THEN
        RAISE 'the note "%" has version %, and not %', n.key, latest, expected
            USING ERRCODE = 'SPCON';
    END IF;
    UPDATE space.notes SET words = NULL
        WHERE (namespace, notebook, key, version) = (n.namespace, n.notebook, n.key, latest);
    DELETE FROM space.notes WHERE (namespace, notebook, key) = (n.namespace, n.notebook, n.key)
        AND version <= latest + 1 - most_versions;
    INSERT INTO space.notes VALUES (DEFAULT, n.namespace, n.notebook, n.key, latest + 1, n.author,
        n.nanoseconds, n.size, n.tags, n.content, n.words);
    IF most_bytes < (SELECT sum(size) FROM space.notes
        WHERE (namespace, notebook) = (n.namespace, n.notebook))
    THEN
        RAISE 'the notebook % is at its limit of % MiB', n.notebook, most_bytes >> 20
            USING ERRCODE = 'SPQUO';
    END IF;
    RETURN latest + 1;
END $$;
