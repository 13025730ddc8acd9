//! One JSON-RPC message from a guest. It is written anew, so that a server reads just what was decided on.

use serde_json::{Map, Value, json};

const KEYS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
const CALL: &str = "tools/call";
/// What is shown of a call's arguments.
const MAX_SHOWN: usize = 1000;

#[derive(Debug)]
pub struct Message(Map<String, Value>);

impl Message {
    pub const MAX_SIZE: usize = 4 << 20;

    pub fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        let message = Self(serde_json::from_slice(bytes).map_err(|_| "it is not one JSON-RPC message")?);
        // Some servers match keys in any letter case, and by Unicode's rules.
        if !message.0.keys().all(|key| KEYS.contains(&key.as_str())) {
            return Err("it has a key that JSON-RPC does not");
        }
        let is_plain =
            |text: &str| text.len() <= 128 && text.chars().all(|c| c.is_ascii_alphanumeric() || "/_-.$".contains(c));
        if message.0.get("method").is_some_and(|method| !method.as_str().is_some_and(is_plain)) {
            return Err("its method is not a plain name");
        }
        if !message.method().is_some_and(|method| method.eq_ignore_ascii_case(CALL)) {
            return Ok(message);
        }
        let keys = message.0.get("params").and_then(Value::as_object).into_iter().flat_map(Map::keys);
        let names = keys.filter(|key| key.eq_ignore_ascii_case("name") || !is_plain(key)).count();
        match message.tool() {
            Some(tool) if names == 1 && tool.len() <= 256 => Ok(message),
            _ => Err("it does not name one tool"),
        }
    }

    pub fn method(&self) -> Option<&str> {
        self.0.get("method")?.as_str()
    }

    /// Set if it wants a response.
    pub fn request_id(&self) -> Option<&Value> {
        self.method().and(self.0.get("id"))
    }

    /// The one that it calls.
    pub fn tool(&self) -> Option<&str> {
        self.method().filter(|method| *method == CALL).and(self.0.get("params")?.get("name")?.as_str())
    }

    /// For the user who is asked. If they are cut short, a digest stands for the whole.
    pub fn arguments(&self) -> String {
        let given = self.0.get("params").and_then(Value::as_object).into_iter().flatten();
        let given = Vec::from_iter(given.filter(|(key, _)| key.eq_ignore_ascii_case("arguments")));
        let all = Vec::from_iter(given.iter().map(|(_, value)| value.to_string())).join(" ");
        if all.len() <= MAX_SHOWN {
            return all;
        }
        let digest = sbx_base::hash::sha256(all.as_bytes());
        let start = &all[..all.floor_char_boundary(MAX_SHOWN)];
        format!("{start}... (cut short: {} bytes, SHA-256 {digest})", all.len())
    }

    /// On one line.
    pub fn text(&self) -> String {
        serde_json::to_string(&self.0).unwrap_or_default()
    }

    /// A response that the model gets to read.
    pub fn refusal(&self, text: &str) -> String {
        let id = self.0.get("id");
        match self.tool() {
            Some(_) => {
                json!({"jsonrpc": "2.0", "id": id, "result": {"content": [{"type": "text", "text": text}], "isError": true}})
            }
            None => json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32000, "message": text}}),
        }
        .to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_server_could_read_as_another_call_is_refused() {
        for text in [
            r#"[{"method":"tools/call","params":{"name":"a"}}]"#,
            r#"{"method":"ping","Method":"tools/call"}"#,
            r#"{"method":"Tools/Call","params":{"name":"a"}}"#,
            r#"{"method":"tools/call ","params":{"name":"a"}}"#,
            r#"{"method":["tools/call"],"params":{"name":"a"}}"#,
            r#"{"method":"tools/call","params":{"name":"a","NAME":"b"}}"#,
            r#"{"method":"tools/call","params":{"name":"a","name\u0000":"b"}}"#,
            r#"{"method":"tools/call","params":["a"]}"#,
            r#"{"method":"ping"} {"method":"tools/call"}"#,
        ] {
            assert!(Message::parse(text.as_bytes()).is_err(), "{text}");
        }
    }

    #[test]
    fn a_doubled_key_reaches_the_server_once() {
        let message =
            Message::parse(b"{\"method\":\"tools/call\",\n\"params\":{\"name\":\"a\",\"name\":\"b\"}}").unwrap();
        assert_eq!((message.tool(), &*message.text()), (Some("b"), r#"{"method":"tools/call","params":{"name":"b"}}"#));
    }

    #[test]
    fn long_arguments_that_differ_at_the_end_are_shown_differently() {
        let shown = |end: &str| {
            let call = json!({"method": CALL, "params": {"name": "a", "arguments": "é".repeat(2000) + end}});
            Message::parse(call.to_string().as_bytes()).unwrap().arguments()
        };
        assert!(shown("a") != shown("b") && shown("a").len() < 2 * MAX_SHOWN);
    }
}
