-- A topic is a stream and a hash, its tip. Each entry has a tag that no other has, and names the tag before it.
-- So a reader notices whatever it missed: by trimming, by a restart, or because a sender broke the chain on purpose.
-- An entry's id is `<epoch>-<offset>`: when the stream began, and how many bytes it has had up to and with this entry.

local action, keep_ms, keep_bytes = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function id(tip, offset)
  return string.format('%d-%d', tip.epoch, offset)
end

local function load(index)
  local epoch, offset, tag, aged, aged_at = unpack(redis.call('HMGET', KEYS[index + 1], 'epoch', 'offset', 'tag', 'aged', 'aged_at'))
  if not epoch then
    redis.call('DEL', KEYS[index])
    return { epoch = now, offset = 0, tag = time[1] .. '.' .. time[2], aged = 0, aged_at = now }
  end
  return { epoch = epoch + 0, offset = offset + 0, tag = tag, aged = aged + 0, aged_at = aged_at + 0 }
end

-- What is older than the offset noted `keep_ms` ago goes, and so does what is over `keep_bytes` behind.
local function save(index, tip)
  local oldest = math.max(tip.offset - keep_bytes, 0)
  if now - tip.aged_at >= keep_ms then
    oldest, tip.aged, tip.aged_at = math.max(oldest, tip.aged + 1), tip.offset, now
  end
  redis.call('XTRIM', KEYS[index], 'MINID', id(tip, oldest))
  redis.call('HSET', KEYS[index + 1], 'epoch', tip.epoch, 'offset', tip.offset, 'tag', tip.tag, 'aged', tip.aged, 'aged_at', tip.aged_at)
  redis.call('PEXPIRE', KEYS[index], keep_ms)
  redis.call('PEXPIRE', KEYS[index + 1], keep_ms)
end

-- Returns the time, and then the id and the tag at the end of each topic.
if action == 'look' then
  local ends = { now }
  for index = 1, #KEYS, 2 do
    local tip = load(index)
    save(index, tip)
    ends[#ends + 1] = { id(tip, tip.offset), tip.tag }
  end
  return ends
end

-- Otherwise it appends a sender's numbered batch, once, and returns the time. The last two keys are
-- the senders that have not signed off, each with its last time, and this one's count.
-- If Redis has forgotten the batch before, and the sender does not know that yet, it does nothing and returns 0.
local sender, number, knows = ARGV[4], tonumber(ARGV[5]), ARGV[6] == '1'
local count = tonumber(redis.call('GET', KEYS[#KEYS]) or 0)
if count >= number then
  return now
elseif count < number - 1 and not knows then
  return 0
end
for index = 1, #KEYS - 2, 2 do
  local tip, data, lost_until = load(index), ARGV[6 + index], tonumber(ARGV[7 + index])
  local tag = sender .. ':' .. ARGV[5]
  if tip.epoch <= lost_until then
    tip.tag = 'lost:' .. tag
  end
  if data ~= '' then
    tip.offset = tip.offset + #data
    redis.call('XADD', KEYS[index], id(tip, tip.offset), 'after', tip.tag, 'tag', tag, 'data', data)
    tip.tag = tag
  end
  save(index, tip)
end
redis.call('ZADD', KEYS[#KEYS - 1], now, sender)
redis.call('ZREMRANGEBYSCORE', KEYS[#KEYS - 1], 0, now - 86400000)
redis.call('PEXPIRE', KEYS[#KEYS - 1], keep_ms)
redis.call('SET', KEYS[#KEYS], number, 'PX', keep_ms)
return now
