-- A state file as format 2 was first written. Never edit it: a new format gets a file of its own.
BEGIN TRANSACTION;
CREATE TABLE documents (name TEXT PRIMARY KEY, content TEXT NOT NULL);
INSERT INTO "documents" VALUES('memory/node/dc1/host1','{"boot": "boot-1", "timers": {}, "removals": {"host1/_nomad-task-00000001-0000-0000-0000-000000000000-server-web-http": [9.5]}, "cleaned": {"host1": 9.5}, "client_boot": "boot-1", "client_address": "10.0.0.1:4646", "recorded": ["00000001-0000-0000-0000-000000000000"], "links": {"host1": ["10.0.0.1:4646"]}, "highest_index": 77, "other_timers": {}}');
INSERT INTO "documents" VALUES('cluster-id/dc1/global/','"cluster-1"');
INSERT INTO "documents" VALUES('eligibility','{"node_id":"node-1","cause":"shutdown_drain","index":12,"sockets":["boot-1/4711"]}');
INSERT INTO "documents" VALUES('declared/registered','{"_reconciler-edge":["0123456789abcdef","fedcba9876543210"]}');
INSERT INTO "documents" VALUES('declared/restarts','{"boot-1":{"edge/lb/haproxy":[8.5]}}');
INSERT INTO "documents" VALUES('templates','{"due":{"edge/lb/haproxy":["/etc/haproxy/haproxy.cfg"]},"files":{"/srv/routes.map":"00000001-0000-0000-0000-000000000000"}}');
CREATE TABLE journal (
            number INTEGER PRIMARY KEY, time REAL NOT NULL, node TEXT NOT NULL, id TEXT NOT NULL,
            service TEXT NOT NULL, allocation TEXT, reason TEXT NOT NULL, detail TEXT NOT NULL,
            outcome TEXT, registration TEXT NOT NULL, kind TEXT NOT NULL DEFAULT 'service', layers TEXT, checks TEXT);
INSERT INTO "journal" VALUES(1,1798209137.79613,'host1','_nomad-task-00000001-0000-0000-0000-000000000000-server-web-http','web','00000001-0000-0000-0000-000000000000','allocation_finished','allocation complete','removed','{"ID":"_nomad-task-00000001-0000-0000-0000-000000000000-server-web-http","Service":"web","Kind":"","Address":"","Port":8080,"Proxy":null,"CreateIndex":0,"ModifyIndex":0,"Tags":["v1"]}','service',NULL,NULL);
CREATE INDEX journal_by_entry ON journal (id, node);
COMMIT;
PRAGMA user_version = 2;
