//! What a sandbox may reach, and with which secrets.

pub mod agent_auth;
pub mod effective_policy;
pub mod login;
pub mod mcp;
pub mod org_policy;
pub mod secret_grants;
