BEGIN TRANSACTION;
CREATE TABLE "links" (
   "device" TEXT PRIMARY KEY,
   "copies" TEXT
);
CREATE TABLE "outcomes" (
   "id" INTEGER PRIMARY KEY,
   "kernel" TEXT,
   "device" TEXT,
   "outcome" TEXT
);
CREATE TABLE "runs" (
   "id" INTEGER PRIMARY KEY,
   "session" INTEGER,
   "job" INTEGER,
   "shape" INTEGER,
   "arrival" REAL,
   "start" REAL,
   "end" REAL,
   "kernel_seconds" REAL,
   "transfer_seconds" REAL,
   "build_seconds" REAL,
   "moved_bytes" INTEGER,
   "predicted_seconds" REAL,
   "priority" INTEGER,
   "context" TEXT
);
INSERT INTO "runs" VALUES(1,1,5,2,6.54901829499976884108e+00,7.18709659599881,7.18823878799958,3.14190000000000053004e-05,0.0,6.36113947999547235667e-01,0,1.66300000000000021372e-06,1,'[[],[[1,16384,true]],["intel-cpu"],""]');
INSERT INTO "runs" VALUES(2,1,6,3,6.54938943100023607257e+00,7.34947291299977223388e+00,7.44708118199923774227e+00,8.89600000000000088514e-06,0.0,2.48180542998451825198e-01,0,1.73616839230497e-06,1,'[[5],[[1,16384,true]],["pocl-cpu"],""]');
INSERT INTO "runs" VALUES(3,1,7,4,6.55718997799886,7.44724184299957414623e+00,7.46140177499910350888e+00,1.34298729990405263379e-02,0.0,0.0,0,9.86248423777555e-06,0,'[[6],[[1,16384,true]],["intel-cpu","pocl-cpu"],""]');
INSERT INTO "runs" VALUES(4,1,12,5,1.33688134730000456333e+01,1.3490120548998675076e+01,1.3495396121999874595e+01,2.1911e-05,0.0,1.19073928999569034203e-01,0,4.148e-06,0,'[[],[[1,16384,true]],["pocl-cpu"],""]');
CREATE TABLE "sessions" (
   "id" INTEGER PRIMARY KEY,
   "uuid" TEXT,
   "started" REAL,
   "policy" TEXT,
   "devices" TEXT,
   "in_place" TEXT
);
INSERT INTO "sessions" VALUES(1,'85938dfe88174fe0b4b2fcc3a2d7f402',1.79821875386332273487e+09,'throughput','[{"id":"intel-cpu","name":"AMD EPYC","kind":"cpu","resources":["core 0"],"key":"intel-cpu|AMD EPYC|2026.22.11.0.18_160000.xmain-hotfix|cores 0","model":"intel|AMD EPYC|2026.22.11.0.18_160000.xmain-hotfix|1 cores","vendor":"intel","driver":"2026.22.11.0.18_160000.xmain-hotfix","cores":[0],"max_work_group_size":8192,"local_mem_size":262144,"global_mem_size":25273532416},{"id":"pocl-cpu","name":"pthread-haswell-AMD EPYC","kind":"cpu","resources":["core 1"],"key":"pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1","model":"pocl|pthread-haswell-AMD EPYC|3.1+debian|1 cores","vendor":"pocl","driver":"3.1+debian","cores":[1],"max_work_group_size":4096,"local_mem_size":524288,"global_mem_size":23126048768}]','["intel-cpu","pocl-cpu"]');
CREATE TABLE "shapes" (
   "id" INTEGER PRIMARY KEY,
   "kernel" TEXT,
   "name" TEXT,
   "variant" TEXT,
   "device" TEXT,
   "work" TEXT,
   "runs" INTEGER,
   "recent" TEXT,
   "updated" REAL
);
INSERT INTO "shapes" VALUES(1,'b2ea5da6cec22e1e','scale','','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["b2ea5da6cec22e1e","scale",4096.0,16384,[9.0],[],[4096],[],""]',1,'[1.663e-6]',1.79821876039427661899e+09);
INSERT INTO "shapes" VALUES(2,'b2ea5da6cec22e1e','scale','','intel-cpu|AMD EPYC|2026.22.11.0.18_160000.xmain-hotfix|cores 0','["b2ea5da6cec22e1e","scale",4096.0,16384,[9.0],[],[4096],[64],"zeros"]',1,'[0.000031419000000000005]',1.79821876132472443579e+09);
INSERT INTO "shapes" VALUES(3,'b2ea5da6cec22e1e','scale','','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["b2ea5da6cec22e1e","scale",4096.0,16384,[9.0],[],[4096],[64],"zeros"]',1,'[8.896000000000001e-6]',1.79821876132472443579e+09);
INSERT INTO "shapes" VALUES(4,'6d0a635ed87c5425','<lambda>','','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["6d0a635ed87c5425","<lambda>",3.0,16384,[],[],[],[],""]',1,'[0.013429872999040526]',1.79821876132472443579e+09);
INSERT INTO "shapes" VALUES(5,'8e41803f51e8dd19','stencil u','overlapped, x=8192, depth=2, vector=16','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["8e41803f51e8dd19","stencil u",16384.0,16384,[],[],[4096,4],[],""]',2,'[4.148e-6,0.000021911]',1.79821876735871887201e+09);
CREATE TABLE "sketches" (
   "id" INTEGER PRIMARY KEY,
   "kernel" TEXT,
   "device" TEXT,
   "work" TEXT,
   "method" INTEGER,
   "sketch" TEXT
);
CREATE TABLE "tunings" (
   "id" INTEGER PRIMARY KEY,
   "kernel" TEXT,
   "device" TEXT,
   "work" TEXT,
   "form" TEXT,
   "trial" TEXT
);
INSERT INTO "tunings" VALUES(1,'b2ea5da6cec22e1e','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["b2ea5da6cec22e1e","scale",4096.0,16384,[9.0],[],[4096],[],""]','{}','[["b2ea5da6cec22e1e","scale",4096.0,16384,[9.0],[],[4096],[],""],"pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1",{},"ok",1.663e-6,"",[]]');
INSERT INTO "tunings" VALUES(2,'b2ea5da6cec22e1e','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["b2ea5da6cec22e1e","scale",4096.0,16384,[9.0],[],[4096],[],""]','{"macros":[["W","2"]],"factors":[4],"local":[64]}','[["b2ea5da6cec22e1e","scale",4096.0,16384,[9.0],[],[4096],[],""],"pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1",{"macros":[["W","2"]],"factors":[4],"local":[64]},"ok",9.027e-6,"",["n > 0"]]');
INSERT INTO "tunings" VALUES(3,'b2ea5da6cec22e1e','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["b2ea5da6cec22e1e","scale",4096.0,16384,[9.0],[],[4096],[],""]','{"macros":[["W","2"]],"factors":[8],"stride":0,"local":[128]}','[["b2ea5da6cec22e1e","scale",4096.0,16384,[9.0],[],[4096],[],""],"pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1",{"macros":[["W","2"]],"factors":[8],"stride":0,"local":[128]},"ok",0.000020688000000000003,"",["n > 0"]]');
INSERT INTO "tunings" VALUES(4,'8e41803f51e8dd19','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["8e41803f51e8dd19","stencil u",16384.0,16384,[],[],[4096,4],[],""]','{"choices":[["form","overlapped"],["x",8192],["depth",2],["vector",16]]}','[["8e41803f51e8dd19","stencil u",16384.0,16384,[],[],[4096,4],[],""],"pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1",{"choices":[["form","overlapped"],["x",8192],["depth",2],["vector",16]]},"ok",4.148e-6,"",[]]');
INSERT INTO "tunings" VALUES(5,'8e41803f51e8dd19','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["8e41803f51e8dd19","stencil u",16384.0,16384,[],[],[4096,4],[],""]','{"choices":[["form","tiles"],["x",1024],["depth",1],["vector",16]]}','[["8e41803f51e8dd19","stencil u",16384.0,16384,[],[],[4096,4],[],""],"pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1",{"choices":[["form","tiles"],["x",1024],["depth",1],["vector",16]]},"ok",8.034000000000001e-6,"",[]]');
INSERT INTO "tunings" VALUES(6,'8e41803f51e8dd19','pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1','["8e41803f51e8dd19","stencil u",16384.0,16384,[],[],[4096,4],[],""]','{"choices":[["form","overlapped"],["x",2048],["depth",2],["vector",8]]}','[["8e41803f51e8dd19","stencil u",16384.0,16384,[],[],[4096,4],[],""],"pocl-cpu|pthread-haswell-AMD EPYC|3.1+debian|cores 1",{"choices":[["form","overlapped"],["x",2048],["depth",2],["vector",8]]},"ok",9.067e-6,"",[]]');
CREATE UNIQUE INDEX "idx_sessions_uuid"
    ON "sessions" ("uuid");
CREATE UNIQUE INDEX "idx_shapes_kernel_variant_device_work"
    ON "shapes" ("kernel", "variant", "device", "work");
CREATE INDEX "idx_shapes_updated"
    ON "shapes" ("updated");
CREATE UNIQUE INDEX "idx_runs_session_job"
    ON "runs" ("session", "job");
CREATE UNIQUE INDEX "idx_sketches_kernel_device_work"
    ON "sketches" ("kernel", "device", "work");
CREATE UNIQUE INDEX "idx_outcomes_kernel_device"
    ON "outcomes" ("kernel", "device");
CREATE UNIQUE INDEX "idx_tunings_kernel_device_work_form"
    ON "tunings" ("kernel", "device", "work", "form");
COMMIT;
PRAGMA application_id = 1213485891;
PRAGMA user_version = 1;
