-- What a cluster adds. Each change is one statement, so a frozen client never holds a lock.

-- It has a row once the database is a cluster's. `version` counts the changes to documents.
CREATE TABLE space.cluster (
    is_one boolean PRIMARY KEY DEFAULT true CHECK (is_one),
    id text NOT NULL,
    key_check text NOT NULL,
    version bigint NOT NULL DEFAULT 0
);

-- To delete a row is to declare that node lost.
CREATE TABLE space.nodes (
    id text COLLATE "C" PRIMARY KEY,
    name text NOT NULL,
    url text,
    isolation text NOT NULL,
    memory bigint NOT NULL,
    used bigint NOT NULL DEFAULT 0,
    has text[] NOT NULL DEFAULT '{}',
    draining boolean NOT NULL DEFAULT false,
    expires timestamptz NOT NULL
) WITH (fillfactor = 30);

-- A control plane writes as NULL, and needs no lease.
CREATE FUNCTION space.has_lease(writer text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF writer IS NOT NULL
        AND NOT EXISTS (SELECT FROM space.nodes WHERE id = writer AND expires > clock_timestamp())
    THEN
        RAISE 'the lease of this node has run out' USING ERRCODE = 'SPLEA';
    END IF;
    RETURN true;
END $$;

-- With no `content` it removes. Says whether the generation was the right one.
CREATE FUNCTION space.put_document(writer text, k text, i text, g bigint, content text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v bigint;
BEGIN
    UPDATE space.cluster SET version = version + 1 RETURNING version INTO v;
    PERFORM space.has_lease(writer);
    IF content IS NULL THEN
        DELETE FROM space.documents WHERE (kind, id, generation) = (k, i, g) AND v IS NULL;
        UPDATE space.documents SET body = NULL, version = v WHERE (kind, id, generation) = (k, i, g);
        RETURN NOT EXISTS (SELECT FROM space.documents WHERE (kind, id) = (k, i) AND body IS NOT NULL);
    ELSIF g = 1 THEN
        INSERT INTO space.documents AS old VALUES (k, i, g, content, v) ON CONFLICT (kind, id)
            DO UPDATE SET generation = g, body = content, version = v WHERE old.body IS NULL;
    ELSE
        UPDATE space.documents SET generation = g, body = content, version = v
            WHERE (kind, id, generation) = (k, i, g - 1) AND body IS NOT NULL;
    END IF;
    RETURN FOUND;
END $$;

-- `body` is the record, or NULL while its first VM starts. The columns after it follow from it.
CREATE TABLE space.sandboxes (
    id text COLLATE "C" PRIMARY KEY,
    node text COLLATE "C" REFERENCES space.nodes ON DELETE SET NULL,
    last_node text,
    arrived boolean NOT NULL,
    moves bigint NOT NULL,
    generation bigint NOT NULL,
    body text,
    namespace text COLLATE "C" NOT NULL,
    name text COLLATE "C",
    key text COLLATE "C",
    durable boolean NOT NULL,
    state text NOT NULL,
    has_vm boolean NOT NULL,
    cpus bigint NOT NULL,
    memory bigint NOT NULL,
    disk bigint NOT NULL,
    due timestamptz,
    needs text,
    mentions text[] NOT NULL,
    CONSTRAINT sandbox_name UNIQUE (namespace, name)
) WITH (fillfactor = 80);
CREATE UNIQUE INDEX sandbox_key ON space.sandboxes (namespace, key) WHERE key IS NOT NULL;
CREATE INDEX ON space.sandboxes (node, has_vm) WHERE node IS NOT NULL;
CREATE INDEX ON space.sandboxes (node) WHERE node IS NOT NULL AND NOT arrived;
CREATE INDEX ON space.sandboxes (due) WHERE node IS NULL AND due IS NOT NULL;
CREATE INDEX ON space.sandboxes USING gin (mentions);

-- `most` is the quota: sandboxes, disk, CPUs, memory. If what grows would go over it, this stores
-- nothing and gives the totals. An empty `needs` keeps what is stored.
CREATE FUNCTION space.put_sandbox(writer text, s space.sandboxes, is_new boolean, most bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    had space.sandboxes;
    own bigint[] := ARRAY[1, s.disk, s.cpus * s.has_vm::int, s.memory * s.has_vm::int];
    grown bigint[];
    total bigint[];
BEGIN
    IF NOT is_new THEN
        SELECT * INTO had FROM space.sandboxes
            WHERE id = s.id AND node = writer AND generation < s.generation FOR NO KEY UPDATE;
        IF NOT FOUND THEN
            RAISE '% is no longer on this node', s.id USING ERRCODE = 'SPLEA';
        END IF;
    END IF;
    grown := ARRAY[
        CASE WHEN is_new THEN most[1] END,
        CASE WHEN is_new OR own[2] > had.disk THEN most[2] END,
        CASE WHEN own[3] > coalesce(had.cpus * had.has_vm::int, 0) THEN most[3] END,
        CASE WHEN own[4] > coalesce(had.memory * had.has_vm::int, 0) THEN most[4] END];
    IF num_nonnulls(VARIADIC grown) > 0 THEN
        PERFORM pg_advisory_xact_lock(hashtextextended(s.namespace, 2));
        SELECT ARRAY[own[1] + count(*), own[2] + coalesce(sum(disk), 0),
                own[3] + coalesce(sum(cpus) FILTER (WHERE has_vm), 0),
                own[4] + coalesce(sum(memory) FILTER (WHERE has_vm), 0)]
            INTO total FROM space.sandboxes
            WHERE namespace = s.namespace AND id <> s.id AND state <> 'removed';
        IF EXISTS (SELECT FROM unnest(total, grown) AS each(wanted, bound) WHERE wanted > bound) THEN
            RETURN ARRAY(SELECT CASE WHEN wanted > bound THEN wanted ELSE 0 END
                FROM unnest(total, grown) AS each(wanted, bound));
        END IF;
    END IF;
    PERFORM space.has_lease(writer);
    IF is_new THEN
        s.needs := nullif(s.needs, '');
        INSERT INTO space.sandboxes VALUES (s.*);
    ELSE
        UPDATE space.sandboxes
            SET (generation, body, state, has_vm, cpus, memory, disk, due, mentions) = (s.generation,
                    s.body, s.state, s.has_vm, s.cpus, s.memory, s.disk, s.due, s.mentions),
                needs = CASE WHEN s.needs = '' THEN needs ELSE s.needs END, last_node = writer
            WHERE id = s.id;
    END IF;
    RETURN NULL;
END $$;

-- What cannot outlive its node.
CREATE FUNCTION space.lose_node() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM space.sandboxes WHERE node = OLD.id AND (body IS NULL OR NOT durable AND arrived);
    RETURN OLD;
END $$;
CREATE TRIGGER lose BEFORE DELETE ON space.nodes FOR EACH ROW EXECUTE FUNCTION space.lose_node();

-- `node` took it. It is uploaded once there is a whole parcel that has its id as a name.
CREATE TABLE space.checkpoints (
    id text COLLATE "C" PRIMARY KEY,
    namespace text COLLATE "C" NOT NULL,
    sandbox text COLLATE "C" NOT NULL,
    node text COLLATE "C" NOT NULL,
    volume text NOT NULL,
    image text COLLATE "C" NOT NULL,
    is_asked boolean NOT NULL,
    is_uploaded boolean NOT NULL,
    removed timestamptz,
    manifest text NOT NULL
);
CREATE INDEX ON space.checkpoints (sandbox);
CREATE INDEX ON space.checkpoints (namespace, image);
CREATE INDEX ON space.checkpoints (node) WHERE NOT is_uploaded AND removed IS NULL;
CREATE INDEX ON space.checkpoints (removed) WHERE removed IS NOT NULL;

CREATE FUNCTION space.drop_automatic() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE space.checkpoints SET removed = now()
        WHERE sandbox = OLD.id AND NOT is_asked AND removed IS NULL;
    RETURN OLD;
END $$;
CREATE TRIGGER tidy AFTER DELETE ON space.sandboxes
    FOR EACH ROW EXECUTE FUNCTION space.drop_automatic();

-- A workspace's Git repository. `seq` counts its changes.
CREATE TABLE space.repositories (
    id text COLLATE "C" PRIMARY KEY,
    document text COLLATE "C" NOT NULL,
    seq bigint NOT NULL,
    created timestamptz NOT NULL DEFAULT now()
);
CREATE TABLE space.refs (
    repository text COLLATE "C" REFERENCES space.repositories ON DELETE CASCADE,
    name text COLLATE "C",
    target text NOT NULL,
    seq bigint NOT NULL,
    PRIMARY KEY (repository, name)
);
CREATE INDEX ON space.refs (repository, seq);

-- An object in the bucket. Its key is never used again, and with no users it never gets one.
CREATE TABLE space.objects (key text COLLATE "C" PRIMARY KEY, users bigint NOT NULL);
CREATE INDEX ON space.objects (key) WHERE users = 0;

-- Files in the bucket. `id` is the key of their index, and `writer` is set until they are whole.
CREATE TABLE space.parcels (
    id text COLLATE "C" PRIMARY KEY,
    namespace text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    writer text COLLATE "C" REFERENCES space.nodes ON DELETE CASCADE,
    objects text[] NOT NULL,
    used timestamptz NOT NULL DEFAULT now(),
    repository text COLLATE "C" REFERENCES space.repositories ON DELETE CASCADE,
    seq bigint
);
CREATE UNIQUE INDEX parcel_name ON space.parcels (namespace, name)
    WHERE writer IS NULL AND repository IS NULL;
CREATE INDEX ON space.parcels (writer) WHERE writer IS NOT NULL;
CREATE INDEX ON space.parcels (repository, seq) WHERE repository IS NOT NULL;
CREATE INDEX ON space.parcels (used) WHERE repository IS NULL AND name NOT LIKE 'cp-%';

CREATE FUNCTION space.drop_parcel() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE space.objects SET users = users - 1 WHERE key IN
        (SELECT key FROM space.objects WHERE key = ANY (OLD.objects) ORDER BY key FOR UPDATE);
    RETURN OLD;
END $$;
CREATE TRIGGER tidy AFTER DELETE ON space.parcels FOR EACH ROW EXECUTE FUNCTION space.drop_parcel();

-- Moves refs and adds the parcel that has their objects, if the first is at `expected`. With no
-- such word, the repository is new. Gives the number of the change, or NULL.
CREATE FUNCTION space.move_refs(
    who text, repo text, doc text, parcel text, names text[], targets text[], expected text
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    n bigint;
    clash text;
BEGIN
    INSERT INTO space.repositories SELECT repo, doc, 0 WHERE expected IS NULL;
    SELECT seq + 1 INTO n FROM space.repositories WHERE id = repo FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RAISE 'the workspace was removed' USING ERRCODE = 'SPCON';
    END IF;
    PERFORM space.has_lease(who);
    IF expected <> coalesce((SELECT target FROM space.refs WHERE (repository, name) = (repo, names[1])), '')
    THEN
        RETURN NULL;
    END IF;
    -- Git keeps refs as files, so none can be the directory of another.
    SELECT name INTO clash FROM space.refs WHERE repository = repo AND expected = ''
        AND (starts_with(name, names[1] || '/') OR starts_with(names[1], name || '/'));
    IF FOUND THEN
        RAISE '% cannot be made beside %', names[1], clash USING ERRCODE = 'SPCON';
    END IF;
    UPDATE space.parcels SET writer = NULL, repository = repo, seq = n WHERE id = parcel;
    IF NOT FOUND THEN
        RAISE 'its upload was given up' USING ERRCODE = 'SPLEA';
    END IF;
    UPDATE space.repositories SET seq = n WHERE id = repo;
    INSERT INTO space.refs SELECT repo, each.name, each.target, n
        FROM unnest(names, targets) AS each(name, target)
        ON CONFLICT (repository, name) DO UPDATE SET target = EXCLUDED.target, seq = n;
    RETURN n;
END $$;

-- A client's connection to a control plane, with the nodes on which it holds something.
CREATE TABLE space.sessions (
    id bigint PRIMARY KEY,
    nodes text[] NOT NULL DEFAULT '{}',
    expires timestamptz NOT NULL
);

CREATE TABLE space.audit (
    namespace text COLLATE "C",
    log text COLLATE "C",
    nanoseconds bigint,
    nonce bigint,
    line text NOT NULL,
    PRIMARY KEY (namespace, log, nanoseconds, nonce)
);
CREATE INDEX ON space.audit (nanoseconds);
