//! What the agents' model APIs answer. Told `RUN{{SCRIPT}}`, a model has its agent run that, and otherwise it says "noted".

use super::{Value, json};

/// The script that is asked for, unless the request already has its result.
fn script_in(request: &str) -> Option<String> {
    let has_result = request.contains("\"tool_result\"") || request.contains("_call_output\"");
    let (script, _) = request.rsplit_once("RUN{{")?.1.split_once("}}")?;
    (!has_result).then(|| serde_json::from_str(&format!("\"{script}\"")).unwrap())
}

pub fn claude(request: &str) -> Vec<Value> {
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let id = fastrand::u64(..);
    let (block, delta, stop) = match script_in(request).filter(|_| request.contains("\"Bash\"")) {
        Some(script) => (
            json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": "Bash", "input": {}}),
            json!({"type": "input_json_delta", "partial_json": json!({"command": script}).to_string()}),
            "tool_use",
        ),
        None => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": "noted"}),
            "end_turn",
        ),
    };
    let message = json!({"id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": "stand-in", "content": [], "usage": usage});
    vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

pub fn codex(request: &str) -> Vec<Value> {
    let response = json!({"id": format!("resp_{}", fastrand::u64(..))});
    let item = match script_in(request) {
        Some(script) => {
            json!({"type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": json!({"cmd": script}).to_string()})
        }
        None => {
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "noted"}]})
        }
    };
    let mut events = vec![json!({"type": "response.created", "response": response})];
    // With this, Codex only warms its connection up.
    if !request.contains("\"generate\":false") {
        events.push(json!({"type": "response.output_item.done", "item": item}));
    }
    events.push(json!({"type": "response.completed", "response": response}));
    events
}
