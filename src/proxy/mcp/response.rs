//! The MCP gateway's own responses.

use hyper::{Response, StatusCode};
use sbx_net::body::{Body, typed};

pub fn reply(status: StatusCode, content_type: &'static str, text: String) -> Response<Body> {
    let mut response = typed(text, content_type);
    *response.status_mut() = status;
    response
}

pub fn refusal(status: StatusCode, text: &str) -> Response<Body> {
    reply(status, "text/plain; charset=utf-8", format!("{text}\n"))
}

pub fn json(text: String) -> Response<Body> {
    reply(StatusCode::OK, "application/json", text)
}
