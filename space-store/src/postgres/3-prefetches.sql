-- A checkpoint that `node` is asked to download, because `sandbox` is about to move there.
-- That node deletes the row when it has finished or failed.
CREATE TABLE space.prefetches (
    sandbox text COLLATE "C" PRIMARY KEY REFERENCES space.sandboxes ON DELETE CASCADE,
    node text COLLATE "C" NOT NULL REFERENCES space.nodes ON DELETE CASCADE,
    checkpoint text COLLATE "C" NOT NULL,
    has_begun boolean NOT NULL
);

-- Each role that may change sandboxes may use the new table too.
DO $$
DECLARE
    member text;
BEGIN
    FOR member IN SELECT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl)
        WHERE oid = 'space.sandboxes'::regclass AND privilege_type = 'UPDATE'
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON space.prefetches TO ' || member;
    END LOOP;
END $$;
