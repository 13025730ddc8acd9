//! One intercepted HTTP request, from its decision to its response.

pub mod body_rules;
pub mod exchange;
pub mod half_close;
pub mod inject_secrets;
pub mod leak_check;
pub mod normalize;
pub mod redact_response;
pub mod registry_redirects;
pub mod request_scanner;
pub mod webhook;
pub mod websocket;
