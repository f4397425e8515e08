//! Why a call failed. Callers explain the refusals that they expect, and the rest are explained here.

use std::time::SystemTime;

use model::Problem;

/// AWS refuses a signature whose time is further off than this.
const MAX_SKEW_SECONDS: i64 = 300;

#[derive(Debug)]
pub enum Error {
    /// AWS did not answer, or its answer was not understood.
    Failed(Problem),
    Refused(Refusal),
}

#[derive(Debug)]
pub struct Refusal {
    /// Such as `eks:DescribeCluster`.
    pub action: &'static str,
    pub status: u16,
    pub code: String,
    pub message: String,
}

impl Refusal {
    pub(crate) fn new(action: &'static str, status: u16, code: &str, message: &str) -> Self {
        // Codes come as `namespace#Code` or `Code:link`.
        let code = code.rsplit('#').next().and_then(|code| code.split(':').next());
        // After its first line a signature error quotes the request, session token included.
        let message = message.lines().next().unwrap_or_default().chars().take(400).collect();
        Self { action, status, code: code.unwrap_or_default().to_owned(), message }
    }

    /// From the XML of EC2 and S3.
    pub(crate) fn of_xml(action: &'static str, status: u16, body: &[u8]) -> Self {
        let document =
            str::from_utf8(body).ok().and_then(|xml| roxmltree::Document::parse(xml).ok());
        let field = |name| {
            let mut all = document.iter().flat_map(roxmltree::Document::descendants);
            all.find(|node| node.has_tag_name(name))
                .and_then(|node| node.text())
                .unwrap_or_default()
        };
        Self::new(action, status, field("Code"), field("Message"))
    }

    pub(crate) fn is_throttling(&self) -> bool {
        let codes = ["Throttl", "TooMany", "RequestLimitExceeded", "SlowDown"];
        self.status == 429 || codes.iter().any(|code| self.code.starts_with(code))
    }

    pub fn is_denial(&self) -> bool {
        matches!(&*self.code, "AccessDenied" | "AccessDeniedException" | "UnauthorizedOperation")
    }

    pub fn is_transient(&self) -> bool {
        self.status >= 500 || self.is_throttling() || self.code == "RequestTimeout"
    }

    /// AWS's own code and message.
    pub fn detail(&self) -> String {
        let code =
            if self.code.is_empty() { format!("HTTP {}", self.status) } else { self.code.clone() };
        match self.message.trim_end_matches('.') {
            "" => code,
            message => format!("{code}: {message}"),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Failed(problem)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        error.explained_to("node")
    }
}

impl Error {
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Failed(problem) => problem.is_transient(),
            Self::Refused(refusal) => refusal.is_transient(),
        }
    }

    pub(crate) fn is_throttling(&self) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.is_throttling())
    }

    pub fn explained_to(self, caller: &str) -> Problem {
        let refusal = match self {
            Error::Failed(problem) => return problem,
            Error::Refused(refusal) => refusal,
        };
        let fix = if refusal.is_transient() {
            "Try again in a few minutes.".into()
        } else if refusal.is_denial() {
            format!("Allow {} in the policy of the {caller}'s IAM role.", refusal.action)
        } else {
            format!("Check the {caller}'s IAM role and the region, then try again.")
        };
        let problem =
            Problem::new(format!("AWS refused {}", refusal.action), refusal.detail(), fix);
        if refusal.is_transient() { problem.transient() } else { problem }
    }
}

pub(crate) fn check_clock(date: Option<&str>, now: SystemTime) -> Result<(), Problem> {
    clock_offset(date, now).map(drop)
}

/// How many seconds this machine's clock is off a reply's `Date` header, if AWS allows that much.
pub fn clock_offset(date: Option<&str>, now: SystemTime) -> Result<Option<i64>, Problem> {
    let Some(theirs) = date.and_then(|date| httpdate::parse_http_date(date).ok()) else {
        return Ok(None);
    };
    let (off, direction) = match now.duration_since(theirs) {
        Ok(ahead) => (ahead.as_secs_f64().round() as i64, "ahead of"),
        Err(behind) => (behind.duration().as_secs_f64().round() as i64, "behind"),
    };
    if off < MAX_SKEW_SECONDS {
        return Ok(Some(off));
    }
    Err(Problem::new(
        "this machine's clock is wrong",
        format!(
            "it is {} minutes ({off} s) {direction} AWS's, and AWS allows a skew of 5 minutes",
            (off + 30) / 60
        ),
        "Set the time and keep it right with NTP (`timedatectl set-ntp true`), then try again.",
    ))
}
