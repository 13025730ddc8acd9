//! Error responses, and their codes.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use sbx_base::error::Report;
use sbx_policy::OrgDenial;
use serde::Serialize;
use std::fmt::Display;
use utoipa::ToSchema;

pub type ApiResult<T> = Result<T, Problem>;

/// A limit is needed because a message may quote the request.
const MAX_MESSAGE: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Malformed,
    Unauthorized,
    Forbidden,
    NotFound,
    WrongMethod,
    TooSlow,
    Conflict,
    TooLarge,
    Invalid,
    TooMany,
    Failed,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Problem {
    pub code: Code,
    /// The cause.
    pub message: String,
    /// The next step.
    hint: Option<String>,
}

impl Code {
    pub fn status(self) -> StatusCode {
        match self {
            Self::Malformed => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::Conflict => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
            Self::TooMany => StatusCode::TOO_MANY_REQUESTS,
            Self::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    pub fn because(self, message: impl Display, hint: impl Display) -> Problem {
        self.of(sbx_base::error::hinted(message, hint))
    }

    pub fn of(self, error: anyhow::Error) -> Problem {
        let Report { mut message, hint } = Report::from(&error);
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        Problem { code: self, message, hint }
    }
}

/// An error that was given no code is the server's own failure.
impl<E: Into<anyhow::Error>> From<E> for Problem {
    fn from(error: E) -> Self {
        let error = error.into();
        if error.is::<OrgDenial>() { Code::Forbidden } else { Code::Failed }.of(error)
    }
}

pub trait WithCode<T> {
    fn with_code(self, code: Code) -> ApiResult<T>;
}

impl<T> WithCode<T> for anyhow::Result<T> {
    fn with_code(self, code: Code) -> ApiResult<T> {
        self.map_err(|error| code.of(error))
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = (self.code.status(), Json(&self)).into_response();
        if self.code == Code::Unauthorized {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        // For the server's own log.
        response.extensions_mut().insert(std::sync::Arc::new(self));
        response
    }
}
