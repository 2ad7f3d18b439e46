"""The ordinary words of the gateway's and the providers' error messages and warnings.

One of them alone reveals nothing about a prompt. A word that is missing here is only masked in the
logs more often than necessary.
"""

from typing import Final

_WORDS: Final = """
    a abort aborted about above accept acceptable accepts access account action active add added
    addition additional admin advisor after ag again against agent aggregate ai alias aliases all
    allow allowed already also alternate alternating ambiguous among amount an ancestors anchor and
    anonymous another answer answered anthropic any anything api apis appended application applies
    apply approval are args argument arguments array arrays arrived as ascii ask assets assistant
    async at attached attempt attempts attribute attribution audio authentication authorization
    authorizes auto available awaits azure background bad badrequesterror balance base bash be
    bearer became because bedrock been before begin begins being belongs below betas between beyond
    bias big bigger billed billing bit blank block blocked blocklist blocks body boolean both bound
    branches break breakpoint breakpoints browser budget built bundle busy but by byte bytes cache
    cached calculated call called caller callers calling calls came can cancelled candidate cannot
    capacity case catalog cause caused change changed changes character characters chars charset
    chat check checked checksum choice choices chunk chunks citation citations cite cited cites
    claim class client clock closed cloud clouds coalesce code collection colons combine combined
    commas comment compact compacted compaction comparison compatible complete completed completion
    completions compressed computer concurrent config configuration configured conflict connect
    connection connector consecutive console const constraints contact contain container contains
    content contents context continuation continue continued continues control conversation
    conversations converse convert converted copy corrupt corrupted cors cost could count counts
    create created credentials credit credits current cursor custom cut cycle d daily data database
    date day days deadline decisions declarations decode decoded decrypted deep deeper deeply
    default deferred defined deflate delete deleted delivered delta demand demo denied deny
    dependent deployment deprecated depth descending described description descriptions descriptors
    deserialize details determine device diagnostics dict did different digits dimensions directory
    disable disabled disconnected discriminator display do docker docs document documents does doesn
    dollars domains down download dropped duration during dynamic each earlier earliest echo editor
    effect effort either element elements else email embed embedding embeddings empty enable enabled
    enclosed encoded encoding encountered encrypted end ended endpoint endpoints ends enforce
    enforced engine enterprise entity entries entry enum env environment equal equivalent error
    errors escalation escape estimate estimated etc event events every exact exceed exceeded exceeds
    exclude exclusive execution exhausted exist exists expected expecting expensive expire expired
    expires explicit export exporter extended extra extraneous failed fails failure failures
    fallback fallbacks false family favicon fence fetch fetched fewer field fields file files filter
    filtered filtering find finished finite first fit flagged flex float floats follow followed
    follows followup for forbidden forced forget fork form format formats forwarded found frame free
    frequency from full function functions further future gateway gemini generate generated
    generates generation geography get give given gives global go goals goes google got gpt grace
    grammar grants greater grok group guarantee guard guardrail gzip had handles hard has hash have
    having header headers healthz hedge here higher history honoured hook hooks host hosted hostname
    hosts hour hourly how however html http https httpx i ico id idempotency identifier identity
    idle ids if ignore ignored image images immediately import in include included incomplete
    incorrect index inference infinite info initial inline input inputs insensitive inside install
    instead instruct instruction instructions insufficient int integer intended interactions
    internal interpreter interrupt interrupted interval intervened invalid is isn issue it item
    items iterator its itself joins journal json just k keep keeps key keyed keys keywords kind
    known labels lacks language large larger last later leads lease least leave ledger left length
    lengths less letters level levels like limit limited limits line lines link linking list listed
    lists literal live load local localhost located log logit logprobs long longer loop lost low
    lower lowered machine made make malformed management manages many maps mark marker markers match
    matching max maximum maxlength may mcp mean media medium member members memory message messages
    meta metadata metrics mib mid middle mime min minimal minimum minute minutes misalignment
    mismatch missing modalities modality mode model models moderate moderation modes modified module
    month monthly more most mount move moved ms multiple must n name named names namespace native
    near nearest need needed needs neither nested nests never new newer next no non none nor not
    nothing now null num number numbers object objects obtained occurred of off offset ok on once
    one only open openai openapi opened opens operator option optional options or order ordering
    organization origin origins otel other others otlp out outcome outlives output outside over
    overflow overload overloaded overrides own p package page pages parallel param parameter
    parameters parse parsed parsing part partial parts passed passthrough past paste patch path
    paths pattern patterns payload payment pdf penalties penalty pending per percent period
    permission permitted pi pip pixels place plain plan playground please plus points policy
    position post pre preceding precondition prefetch prefill prefix prelude prepared presence
    preview previous price priced prices printable probabilities probably process processing profile
    program programmatic programs progress prohibited project prompt prompts properties property
    protocol provide provided provider providers proxy quantizations query queue queued quota quote
    quotes raised ramp ran random range rate raw reach reached reaches read reader reading readyz
    real realtime reason reasoning reasons received recitation recorded recovery recursive redacted
    redis reduce ref reference refusal refusals refused regex region rejected rejecting rejects
    remaining reminder remove rename repeat repeated repeats repetition replaced replaces replica
    reply represent request requested requests require required requires rerank reservation reserve
    reserved residency resolution resource respond responded response responses rest restart
    resubmit result results resumable resume resuming resumption retention retried retrieval retry
    retryable return returned returns revoke revoked role roles rollups room root rotate route
    routing row rpm rule rules run running runs s safe safety said same saved saying says scale
    schema schemas scope script sdk search second section security see seed selected selection self
    send sending sensitive sent separated sequence sequences served server servers serves service
    session sessions set sets setting settings shared shell short shorten shortly should shown shut
    shutting sibling sign signature signer since single site size skill skipped slash slow small
    smaller so something sorry sort source sources spaces specified specify spellings spend spent
    spii standard start started starting state stated stats status steer step steps still stop
    stopped storage store stored stores stream streamed streams streamweir strict string strings
    structure style such sum summaries summary supplied support supported supports sure surpass
    system t tab table tag tagged tags take taken takes target targets task team temperature
    template temporarily temporary terminal text than that the their them then there these they
    think thinking this those thought thoughts thread threshold through throughput tier time timed
    timeout timeouts timezone title tls tmp tmpdir tmpfs to today together token tokens too tool
    tools toolset top total towards tpm traceback tracing trailing transcribe translated transport
    true truncated truncation trusted try trying ttl tunnel tuple turbo turn turned turns twice two
    type types typical ui unable unauthenticated unauthorized unavailable uncompressed under
    unexpected unexpectedly union unique unknown unless unportable unpriced unprocessable
    unrecognized unsafe unset unstreamed unsupported unterminated until up upstream uri url urls us
    usable usage usd use used user uses utc utf uuid v valid validated validation valkey value
    values variable vector vectors vendor verbosity verified version video violation visit wait
    waiting warm warning warnings was way we web website week weekly were what when where which
    while whitespace who whole whose why width will window with within without work workers
    workspace would writable write writer written wrong wrote x xhigh year yet you your zdr zstd
"""
ERROR_VOCABULARY: Final = frozenset(_WORDS.split())
