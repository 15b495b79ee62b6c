import { api } from '../../scripts/api.js'

export class ServerAway extends Error {
  message = 'ComfyUI is not answering. Start it again, and this page will carry on.'
}

async function call(route, body, signal) {
  const post = { method: 'POST', headers: { 'Content-Type': 'application/json' }, body: JSON.stringify(body) }
  const response = await api.fetchApi(route, body && { ...post, signal }).catch((error) => {
    throw signal?.aborted ? error : new ServerAway()
  })
  const answer = await response.json().catch(() => null)
  if (response.ok && answer) return answer
  const refusals = Object.values(answer?.node_errors ?? {}).flatMap((node) => node.errors)
  const message = refusals[0]?.details ?? answer?.error?.message ?? answer?.error
  throw new Error(message ?? `ComfyUI answered ${route} with ${response.status}.`)
}

export const server = {
  machine: () => call('/stagehand/devices'),
  check: () => call('/stagehand/check'),
  plan: async (request, signal) => {
    const { placement_plan, skipped } = await call('/stagehand/analyze', request, signal)
    return { ...placement_plan, skipped }
  },
  force: (prompt, workflow) => {
    const extra_data = { extra_pnginfo: { workflow }, stagehand: { force: true } }
    return call('/prompt', { prompt, client_id: api.clientId, extra_data })
  },
  convert: (workflow, to) => call('/stagehand/convert', { workflow, to }),
  /** This page's, oldest first: all in the queue, and those among the last `count` that have ended. */
  ownPromptIds: async (count) => {
    const { queue_running, queue_pending } = await call('/queue')
    const ended = Object.values(await call(`/history?max_items=${count}`)).map((each) => each.prompt)
    const items = [...ended, ...queue_running, ...queue_pending.sort(([first], [second]) => first - second)]
    return [...new Set(items.filter(([, , , extra]) => extra.client_id === api.clientId).map(([, id]) => id))]
  },
  report: (id) => call(`/stagehand/runs/${encodeURIComponent(id)}`),
  promptOf: async (id) => {
    const [, , prompt, extra] = (await call(`/history/${encodeURIComponent(id)}`))[id]?.prompt ?? []
    return extra?.extra_pnginfo?.prompt ?? prompt // the first is there if it was converted at the queue
  }
}
