//! An OAuth login as it is stored, and what a guest is shown of it.

use crate::stored::StoredSecret;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};
use url::Url;

const REFRESH_PLACEHOLDER: &str = "sbx-placeholder-refresh";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Login {
    pub(crate) tokens: StoredSecret,
    pub(crate) token_url: Url,
    pub(crate) client_id: String,
    pub(crate) resource: Option<String>,
    pub(crate) claims: Map<String, serde_json::Value>,
    pub account: String,
}

impl Login {
    /// An identity token that says who the user is, and proves nothing.
    pub fn unsigned_identity(&self) -> String {
        let claims = serde_json::Value::from(self.claims.clone()).to_string();
        [r#"{"alg":"none"}"#, &claims, "sbx"].map(|part| BASE64.encode(part)).join(".")
    }

    /// The response to a guest that tries to refresh its placeholders.
    pub fn answer_for_guest(&self, placeholder: &str) -> String {
        let identity = self.unsigned_identity();
        json!({ "access_token": placeholder, "refresh_token": REFRESH_PLACEHOLDER, "id_token": identity, "token_type": "Bearer" }).to_string()
    }
}
