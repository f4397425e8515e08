//! Enrolment by CertificateSigningRequest.

mod enroller;
mod request;
mod requester;
mod signer;

pub(super) use self::enroller::Enroller;
pub(super) use self::signer::CsrSigner;
