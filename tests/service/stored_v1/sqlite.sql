CREATE TABLE agent_otel_leases (
	conversation VARCHAR(255) NOT NULL,
	holder VARCHAR(32) NOT NULL,
	expires DOUBLE NOT NULL,
	PRIMARY KEY (conversation)
);
INSERT INTO "agent_otel_leases" VALUES('tenant:7/Zo%C3%AB%27s%20chat','00000000000000000000000000000000',1700000000.5);
CREATE TABLE agent_otel_messages (
	conversation VARCHAR(255) NOT NULL,
	batch INTEGER NOT NULL,
	messages TEXT NOT NULL,
	created_at DATETIME DEFAULT CURRENT_TIMESTAMP NOT NULL,
	PRIMARY KEY (conversation, batch)
);
INSERT INTO "agent_otel_messages" VALUES('sha256 f0c5192badf6e5fd4275279ce72b7026718bf66d545e82262660aabcd0f3a2cd',0,'{"version":1,"messages":[{"role":"user","parts":[{"type":"text","native":null,"text":"Grüß\u0000"},{"type":"attachment","data":"iVBORw==","media_type":"image/png","name":"a.png","url":null},{"type":"attachment","data":null,"media_type":"application/pdf","name":null,"url":"https://example.com/a"}],"source":null}]}','2027-01-02 09:40:15');
INSERT INTO "agent_otel_messages" VALUES('tenant:7/Zo%C3%AB%27s%20chat',0,'{"version":1,"messages":[{"role":"user","parts":[{"type":"text","native":null,"text":"Grüß\u0000"},{"type":"attachment","data":"iVBORw==","media_type":"image/png","name":"a.png","url":null},{"type":"attachment","data":null,"media_type":"application/pdf","name":null,"url":"https://example.com/a"}],"source":null},{"role":"assistant","parts":[{"type":"reasoning","native":{"signature":"c2ln"},"text":"Hm."},{"type":"hosted_call","arguments":{"query":"refund"},"id":"s1","name":"tool_search","native":{"id":"s1"}},{"type":"hosted_result","call_id":"s1","error":null,"native":{"found":["refund"]},"tools_found":["refund"]},{"type":"opaque","native":{"type":"novel"}},{"type":"text","native":{"phase":"commentary"},"text":"One moment."},{"type":"tool_call","arguments":{"order":40},"id":"c1","malformed":null,"name":"refund","native":{"id":"item"}},{"type":"tool_call","arguments":{},"id":"c2","malformed":"{\"order\":","name":"refund","native":null}],"source":"anthropic:0123456789abcdef"},{"role":"tool","parts":[{"type":"approval_request","call_id":"c1","origin":{"invocation_id":"paused-run","traceparent":"00-0af7651916cd43dd8448eb211c80319c-b7916cd43dd8448e-01"}}],"source":null}]}','2027-01-02 09:40:15');
INSERT INTO "agent_otel_messages" VALUES('tenant:7/Zo%C3%AB%27s%20chat',1,'{"version":1,"messages":[{"role":"tool","parts":[{"type":"approval_decision","approved":true,"call_id":"c1"}],"source":null}]}','2027-01-02 09:40:15');
INSERT INTO "agent_otel_messages" VALUES('tenant:7/Zo%C3%AB%27s%20chat',2,'{"version":1,"messages":[{"role":"tool","parts":[{"type":"tool_result","attachments":[{"data":"iVBORw==","media_type":"image/png","name":"a.png","url":null}],"call_id":"c1","content":"Done.","is_error":false,"name":"refund","tools_found":["refund"]},{"type":"tool_result","attachments":[],"call_id":"c2","content":"Not run.","is_error":true,"name":"refund","tools_found":null}],"source":null}]}','2027-01-02 09:40:15');
INSERT INTO "agent_otel_messages" VALUES('tenant:7/Zo%C3%AB%27s%20chat',3,'{"version":1,"messages":[{"role":"assistant","parts":[{"type":"tool_call","arguments":{"order":41},"id":"c3","malformed":null,"name":"refund","native":null}],"source":null},{"role":"tool","parts":[{"type":"approval_request","call_id":"c3","origin":{"invocation_id":"paused-run","traceparent":"00-0af7651916cd43dd8448eb211c80319c-b7916cd43dd8448e-01"}}],"source":null}]}','2027-01-02 09:40:15');
