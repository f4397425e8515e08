//! How an administrator has a hub run its checks: by two annotations on the hub's record.
//! Annotations raise no generation and are in no backup, so recovery takes no notice of them.
//!
//! Requests are numbered. Checks that were begun for a later request also answer an earlier one, so
//! two administrators may ask at once.

use kube::ResourceExt;
use kube::api::PostParams;
use model::Result;
use model::health::Check;
use serde::{Deserialize, Serialize};

use super::api::explain;
use super::peer::PeerRecord;
use super::records::Records;

const REQUEST: &str = "nodegraft.io/check-request";
const RESULT: &str = "nodegraft.io/check-result";

#[derive(Debug, Clone)]
pub struct CheckRequest {
    /// A record that is restored from a backup is another object, and counts from 1 again.
    record_uid: Option<String>,
    number: u64,
}

#[derive(Serialize, Deserialize)]
struct CheckResult {
    request: u64,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Answer {
    pub checks: Vec<Check>,
    /// How many nodes are connected to the hub.
    pub connected: usize,
}

fn last_request(record: &PeerRecord) -> u64 {
    record.annotations().get(REQUEST).and_then(|text| text.parse().ok()).unwrap_or_default()
}

fn last_result(record: &PeerRecord) -> Option<CheckResult> {
    serde_json::from_str(record.annotations().get(RESULT)?).ok()
}

/// Fails with a transient problem if the record has changed since it was read.
async fn annotate(
    records: &Records,
    mut record: PeerRecord,
    key: &str,
    text: String,
) -> Result<()> {
    record.annotations_mut().insert(key.into(), text);
    let written = records.api.replace(&record.name_any(), &PostParams::default(), &record).await;
    written.map(drop).map_err(explain)
}

impl CheckRequest {
    pub async fn send(records: &Records, hub: &PeerRecord) -> Result<Self> {
        let answered = last_result(hub).map_or(0, |result| result.request);
        let number = last_request(hub).max(answered).saturating_add(1);
        annotate(records, hub.clone(), REQUEST, number.to_string()).await?;
        Ok(Self { record_uid: hub.uid(), number })
    }

    /// The request that the hub has yet to answer.
    pub fn pending(hub: &PeerRecord) -> Option<Self> {
        let request = Self { record_uid: hub.uid(), number: last_request(hub) };
        (request.number > 0 && request.answer_in(hub).is_none()).then_some(request)
    }

    /// Whether the record has not lost it.
    pub fn is_in(&self, hub: &PeerRecord) -> bool {
        hub.uid() == self.record_uid && last_request(hub) >= self.number
    }

    pub fn answer_in(&self, hub: &PeerRecord) -> Option<Answer> {
        let result = last_result(hub).filter(|result| result.request >= self.number)?;
        self.is_in(hub).then_some(result.answer)
    }

    pub async fn answer(&self, records: &Records, name: &str, answer: &Answer) -> Result<()> {
        let record = records.api.get_opt(name).await.map_err(explain)?;
        let Some(record) = record.filter(|record| self.is_in(record)) else { return Ok(()) };
        let result = CheckResult { request: self.number, answer: answer.clone() };
        annotate(records, record, RESULT, serde_json::json!(result).to_string()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<CheckResult>("2/hub-check-result.json");
    }
}
