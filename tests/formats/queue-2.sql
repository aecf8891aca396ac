BEGIN TRANSACTION;
CREATE TABLE clock(revision, runner INTEGER DEFAULT 0, removals INTEGER DEFAULT 0);
INSERT INTO "clock" VALUES(4,0,0);
CREATE TABLE details (id INTEGER PRIMARY KEY, reported INTEGER DEFAULT 0,
            guard TEXT DEFAULT '', place TEXT, usage TEXT);
INSERT INTO "details" VALUES(2,1,'',NULL,NULL);
CREATE TABLE environments (id INTEGER PRIMARY KEY, variables TEXT UNIQUE);
INSERT INTO "environments" VALUES(1,'{"PATH": "/usr/bin"}');
CREATE TABLE format(version);
INSERT INTO "format" VALUES(2);
CREATE TABLE jobs (
            id INTEGER PRIMARY KEY AUTOINCREMENT, request TEXT, environment INTEGER,
            submitted REAL, state TEXT DEFAULT 'waiting', attempt INTEGER DEFAULT 1,
            started REAL, ended REAL, device TEXT, exit_status INTEGER, reason TEXT DEFAULT '',
            launches INTEGER, keeper TEXT DEFAULT '', token TEXT DEFAULT '',
            cancelling INTEGER DEFAULT 0, revision INTEGER);
INSERT INTO "jobs" VALUES(1,'[["sh", "-c", "exit 0"], "/", {}, "first", null, [], 0, null, null, null, 0, "", null, false]',1,1800000000.0,'done',1,1800000001.0,1800000001.5,'pocl-cpu',0,'',0,'','',0,2);
INSERT INTO "jobs" VALUES(2,'[["sh", "-c", "exit $N"], "/", {"N": "3"}, "", 2, [1], 2, 1900000000.0, 60.0, null, 0, "cpu", null, false]',1,1800000000.0,'failed',1,1800000002.0,1800000002.5,'pocl-cpu',3,'',0,'','',0,3);
CREATE TABLE notices (first INTEGER PRIMARY KEY, last INTEGER);
CREATE INDEX jobs_by_revision ON jobs (revision);
CREATE INDEX jobs_by_state ON jobs (state);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',2);
COMMIT;
PRAGMA user_version = 1;
